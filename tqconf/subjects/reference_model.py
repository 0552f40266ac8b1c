"""The reference's stand-in for a server: transformers in this process, with attention through the oracle."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.formats import SlotFormat
from tqconf.canaries import Canary
from tqconf.canaries.files import cached_canary
from tqconf.canaries.vocabulary import names
from tqconf.outcomes import HarnessError
from tqconf.serving.api import Facts, Prompt, Reply
from tqconf.serving.setups import Setup

CHUNK = 256  # queries at a time, which bounds the oracle's score matrix


@dataclass
class _QuantizedHistory:
    """One request's keys and values for each layer, as a cache of this preset gives them back."""

    preset: str | None
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.preset is None:
            return keys, values
        fmt = SlotFormat.of(self.preset, keys.shape[-1])
        old_keys, old_values = self.layers.get(layer, (keys[:0], values[:0]))
        new_keys, new_values = oracle.decode(oracle.encode(keys[len(old_keys) :], values[len(old_keys) :], fmt), fmt)
        self.layers[layer] = torch.cat([old_keys, new_keys]), torch.cat([old_values, new_values])
        return self.layers[layer]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    scaling: float,
    history: _QuantizedHistory,
    **_: Any,
) -> tuple[Tensor, None]:
    """A transformers attention function, for one request. Its inputs are [1, heads, tokens, head_size]."""
    queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
    keys, values = history.extend(module.layer_idx, keys, values)
    end, outputs = len(keys) - len(queries), []
    for chunk in queries.split(CHUNK):
        end += len(chunk)
        outputs.append(oracle.attention(chunk, keys[:end], values[:end], oracle.Scoring(scaling)))
    return torch.cat(outputs)[None].to(query.dtype), None


@dataclass(frozen=True)
class _Generator:
    model: Any
    setup: Setup

    @property
    def facts(self) -> Facts:
        return Facts(self.setup.name, self.setup.context, self.setup.cache)

    def generate(self, prompt: Prompt, count: int, *, logprobs: int = 0, **_: Any) -> Reply:
        assert self.setup.canary
        history, past, new, spelled = _QuantizedHistory(self.setup.cache), None, list(prompt), names(self.setup.canary)
        reply = Reply(count=count)
        for _step in range(count):
            tokens = torch.tensor([new], device=self.model.device)
            step = self.model(tokens, past_key_values=past, use_cache=True, logits_to_keep=1, history=history)
            top = step.logits[0, -1].log_softmax(-1).topk(max(logprobs, 1))
            past, new = step.past_key_values, top.indices[:1].tolist()
            reply.text += f" {spelled[new[0]]}"
            reply.logprobs.append(
                {spelled[i]: p for i, p in zip(top.indices.tolist(), top.values.tolist(), strict=True)}
            )
        return reply


class InProcessModels:
    together = True

    def __init__(self, device: str) -> None:
        transformers.logging.disable_progress_bar()
        transformers.AttentionInterface.register("oracle", _attend)
        self._device, self._models = device, dict[Canary, Any]()

    def get(self, setup: Setup) -> _Generator:
        assert setup.canary
        if setup.canary not in self._models:
            self._models[setup.canary] = self._load(setup.canary)
        return _Generator(self._models[setup.canary], setup)

    def describe(self, setup: Setup) -> dict[str, str]:
        return {}

    def memory(self, setup: Setup) -> None:
        return None

    def _load(self, canary: Canary) -> Any:
        name = "Qwen3_5ForConditionalGeneration" if canary.kind == "hybrid" else "LlamaForCausalLM"
        if not hasattr(transformers, name):
            raise HarnessError(f"transformers {transformers.__version__} has no {name}, which the canary is")
        folder = cached_canary(canary)
        model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="oracle")
        return model.to(self._device)
