"""Inputs whose scores all have one large offset, which changes no weight.

The offset comes from elements that are the same in every key. However a kernel rounds those, or the queries, it moves
all scores alike, so that rounding gets no allowance. A score, a running maximum or a log-sum-exp that is kept in
16 bits is off by a share of the offset.
"""

import math

import torch
from torch import Tensor

from tqconf.attention.checks.output import unit_roundoff
from tqconf.attention.inputs import Inputs
from tqconf.spec.attention import Layer

FLOAT32_STEP = 2**-23
OFFSET_HINT = "all scores share a large offset: is a score, a maximum or a log-sum-exp kept in 16 bits?"


def largest_offset(layer: Layer) -> float:
    """Return the offset up to which float32 costs no more than one further rounding to the layer's dtype.

    Tensor cores truncate, so each of a score's D additions loses up to one step of float32. In squares, that makes
    sqrt(D) steps. It is no more than the dtype's roundoff u if the offset is u / (sqrt(D) step): 362 for float16 and a
    head size of 128. A score that is off by u moves the output as a weight does that is off by u, and the allowance
    of `deviation` is twice what three such roundings make.
    """
    return unit_roundoff(layer.dtype) / (math.sqrt(layer.head_size) * FLOAT32_STEP)


class OffsetInputs(Inputs):
    common: Tensor

    def __init__(self, layer: Layer, device: torch.device, seed: int, *, elementwise: bool) -> None:
        """Keys that are stored `elementwise` share every fourth element. Any other format mixes them, so share all."""
        super().__init__(layer, device, seed)
        self.common = torch.arange(layer.head_size, device=device) % (4 if elementwise else 1) == 0
        self._shared = self.vectors(1) * self.common

    def keys(self, count: int, *, continuing: bool = False) -> Tensor:
        """Give tokens that continue a context the opposite offset, and so no weight.

        A backend may read those raw and the context from its cache, and the two need not round alike.
        """
        return torch.where(self.common, -self._shared if continuing else self._shared, self.vectors(count))

    def queries(self, count: int) -> Tensor:
        """Give each row an offset of its own, between three quarters of the largest and all of it."""
        layer = self._layer
        shared = self._shared.float().repeat_interleave(layer.query_heads // layer.kv_heads, dim=1)
        offsets = largest_offset(layer) * (0.75 + self.normal(count, layer.query_heads, 1) % 0.25)
        aligned = shared * offsets / (layer.scoring.scale * shared.square().sum(-1, keepdim=True))
        return torch.where(self.common, aligned.to(layer.dtype), super().queries(count))
