"""The speculative config of each kind of drafter, with a model of that kind that fits the target's shape."""

from typing import Any

from tqconf.canaries import dflash2
from tqconf.spec.models import text_config

_SHARED_WITH_THE_TARGET = (
    *("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings", "dtype"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_DFLASH2_LAYERS = ["sliding_attention"] * 5  # as in Qwen3.8-27B's drafter


def method_of(kind: str) -> str:
    """Return vLLM's name for a kind of drafter. It tells DFlash2 from DFlash by the model alone."""
    return "dflash" if kind == "dflash2" else kind


def drafter_model(kind: str, target: dict[str, Any]) -> dict[str, Any] | None:
    """Return the Hugging Face config of a drafter, or None if that kind has no model of its own."""
    text = text_config(target)
    shape = {name: text[name] for name in _SHARED_WITH_THE_TARGET if name in text} | {"num_hidden_layers": 1}
    match kind:
        case "draft_model":
            return shape | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
        case "eagle3":
            own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": text["vocab_size"]}
            return shape | own | {"model_type": "llama"}
        case "dflash" | "dflash2":
            own = {"architectures": ["DFlashDraftModel"], "num_target_layers": text["num_hidden_layers"]}
            own |= {"model_type": "qwen3", "dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 3]}}
            return shape | own if kind == "dflash" else dflash2.config_from(shape | own, _DFLASH2_LAYERS)
    return None
