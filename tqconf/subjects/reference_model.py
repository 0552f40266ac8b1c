"""The reference's stand-in for a server: transformers in this process, with attention through the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.formats import SlotFormat
from tqconf.outcomes import HarnessError
from tqconf.serving.settings import ServerSettings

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
    preset: str | None

    def complete(self, prompt: Sequence[int], count: int) -> list[int]:
        history, past, new, answer = _QuantizedHistory(self.preset), None, list(prompt), []
        for _ in range(count):
            tokens = torch.tensor([new], device=self.model.device)
            step = self.model(tokens, past_key_values=past, use_cache=True, logits_to_keep=1, history=history)
            past, new = step.past_key_values, [int(step.logits[0, -1].argmax())]
            answer += new
        return answer

    def draft_counts(self) -> tuple[int, int]:
        return 0, 0  # transformers does not run the MTP head


class InProcessModel:
    def __init__(self, folder: Path, device: torch.device) -> None:
        if not hasattr(transformers, "Qwen3_5ForConditionalGeneration"):
            raise HarnessError(f"transformers {transformers.__version__} has no Qwen3.5, which the canary is")
        transformers.logging.disable_progress_bar()
        transformers.AttentionInterface.register("oracle", _attend)
        model_class: Any = transformers.Qwen3_5ForConditionalGeneration
        self._model = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="oracle").to(device)

    def get(self, settings: ServerSettings) -> _Generator:
        return _Generator(self._model, settings.preset)
