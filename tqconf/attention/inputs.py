"""Seeded inputs, the same on every device."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tqconf.spec.attention import Layer

T = TypeVar("T")

# The deviation of the scores, by row. A peaked softmax shows an error in a key or query; a flat one weighs
# every token, so it shows one lost token among thousands.
SCORE_SPREADS = (3.0, 0.2, 6.0, 1.0)
LARGE = 2**24  # elements. Only cases for a GPU draw so many at once, and the host would take seconds.


class Inputs:
    common: Tensor | None = None  # [head_size]: the elements that are the same in every key that has a weight

    def __init__(self, layer: Layer, device: torch.device, seed: int) -> None:
        self._layer = layer
        self._device = device
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        if math.prod(shape) < LARGE:
            return torch.randn(shape, generator=self._generator).to(self._device)
        seed = int(torch.randint(2**31, (), generator=self._generator))
        return torch.randn(shape, generator=torch.Generator(self._device).manual_seed(seed), device=self._device)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return [items[i] for i in torch.randperm(len(items), generator=self._generator).tolist()]

    def vectors(self, count: int) -> Tensor:
        """Return keys or values with unit Gaussian elements."""
        return self.normal(count, self._layer.kv_heads, self._layer.head_size).to(self._layer.dtype)

    def keys(self, count: int, *, continuing: bool = False) -> Tensor:
        """Return the keys of a context, or those that a step adds to a cached one."""
        return self.vectors(count)

    def queries(self, count: int) -> Tensor:
        layer = self._layer
        row = torch.arange(count)[:, None] + torch.arange(layer.query_heads)
        size = torch.tensor(SCORE_SPREADS)[row % len(SCORE_SPREADS)] / (layer.scoring.scale * layer.head_size**0.5)
        queries = self.normal(count, layer.query_heads, layer.head_size) * size[..., None].to(self._device)
        return queries.to(layer.dtype)
