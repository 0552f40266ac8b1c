"""Queries, keys and values of a small trained model, which is downloaded from Hugging Face."""

from functools import cache
from typing import Any

from torch import Tensor

from tqconf.outcomes.errors import HarnessError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 14, 29)  # the first and last have the largest key bias
TEXT = (
    "A lighthouse keeper wrote down the wind, the tide and the name of every ship at 6 o'clock each morning. "
    "After 31 years, the ledger showed which of the ships had never come back."
)


@cache
def activations() -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return the queries, keys and values of a few layers, as [tokens, heads, head_size] after RoPE."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    seen = []

    def record(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module.layer_idx in LAYERS:
            seen.append((query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)))
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    transformers.AttentionInterface.register("record", record)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="record")
    except OSError as error:
        raise HarnessError(f"cannot download {MODEL}: {error}") from error
    model.float()(tokenizer(TEXT, return_tensors="pt").input_ids)
    return seen
