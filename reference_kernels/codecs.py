"""Layouts other than vLLM's, which keep a key and a value in rows of their own. docs/own-kernels.md has an example."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# Of a Lloyd-Max quantizer on a Gaussian, by bits, from Max (1960). The paper's 0.03 and 0.009 are rounded down.
LLOYD_MAX_DISTORTION = {2: 0.117482, 3: 0.034548, 4: 0.009501}


class Codec(Protocol):
    """How one head's key or value is stored, written to be read and not to be fast."""

    @property
    def size(self) -> int:
        """Bytes in a row."""

    @property
    def distortion(self) -> float:
        """The squared error that theory gives its bits on Gaussian vectors, as a share of their energy."""

    def encode(self, x: Tensor) -> Tensor:
        """float64 [..., head_size] as uint8 [..., size]."""

    def decode(self, rows: Tensor) -> Tensor:
        """The float64 vectors that rows stand for."""


@dataclass(frozen=True)
class RowFormat:
    """A slot that is a key's row and then a value's.

    The roundoffs are for kernels that compute more coarsely than the layer's dtype: the largest relative error of an
    element in the product of queries and keys, and of an element of a value.
    """

    keys: Codec
    values: Codec
    score_roundoff: float = 0.0
    value_roundoff: float = 0.0

    @property
    def size(self) -> int:
        return self.keys.size + self.values.size

    def rows(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots[..., : self.keys.size], slots[..., self.keys.size :]

    def encode(self, keys: Tensor, values: Tensor) -> Tensor:
        return torch.cat([self.keys.encode(keys.double()), self.values.encode(values.double())], -1)

    def decode(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.rows(slots)
        return self.keys.decode(keys), self.values.decode(values)


def to_bytes(x: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    return x.to(dtype).contiguous().view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """The field may lie at an odd address."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype).double()
