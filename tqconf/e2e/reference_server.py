"""The reference's stand-in for a server: transformers in this process, with attention through the oracle."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.formats import SlotFormat
from tqconf.canaries import Canary
from tqconf.canaries.files import cached_canary
from tqconf.canaries.vocabulary import names
from tqconf.outcomes.errors import HarnessError
from tqconf.servers.api import Prompt, Reply, ServerInfo
from tqconf.servers.server_spec import ServerSource, ServerSpec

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


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **more: Any) -> tuple[Tensor, None]:
    """Attend through the oracle, as transformers asks: for one request, as [1, heads, tokens, head_dim]."""
    queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
    keys, values = more["history"].extend(module.layer_idx, keys, values)
    end = len(keys) - len(queries)
    outputs = []
    for chunk in queries.split(CHUNK):
        end += len(chunk)
        outputs.append(oracle.attention(chunk, keys[:end], values[:end], oracle.Scoring(more["scaling"])))
    return torch.cat(outputs)[None].to(query.dtype), None


@dataclass(frozen=True)
class _ReferenceServer:
    model: Any
    canary: Canary
    spec: ServerSpec

    def info(self) -> ServerInfo:
        return ServerInfo(self.spec.name, self.spec.settings.context, self.spec.settings.cache)

    def generate(self, prompt: Prompt, count: int, *, logprobs: int = 0, **_: Any) -> Reply:
        history = _QuantizedHistory(self.spec.settings.cache)
        words = names(self.canary)
        reply = Reply(count=count)
        tokens = torch.tensor([prompt], device=self.model.device)
        past = None
        for _step in range(count):
            step = self.model(tokens, past_key_values=past, use_cache=True, logits_to_keep=1, history=history)
            top = step.logits[0, -1].log_softmax(-1).topk(max(logprobs, 1))
            past = step.past_key_values
            tokens = top.indices[None, :1]
            reply.text += f" {words[top.indices[0]]}"
            reply.logprobs.append({words[i]: float(p) for i, p in zip(top.indices, top.values, strict=True)})
        return reply


class ReferenceServers(ServerSource):
    def __init__(self, device: str) -> None:
        transformers.logging.disable_progress_bar()
        transformers.AttentionInterface.register("oracle", _attend)
        self._device = device

    def get(self, spec: ServerSpec) -> _ReferenceServer:
        assert spec.canary
        return _ReferenceServer(_load(spec.canary, self._device), spec.canary, spec)


@cache
def _load(canary: Canary, device: str) -> Any:
    name = canary.family.architecture
    if not hasattr(transformers, name):
        raise HarnessError(f"transformers {transformers.__version__} has no {name}, which the canary is")
    load = getattr(transformers, name).from_pretrained
    return load(cached_canary(canary), dtype=torch.float32, attn_implementation="oracle").to(device)
