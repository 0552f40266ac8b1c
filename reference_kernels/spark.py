"""The 4-bit slot of vLLM's pull request 38280, as the DGX Spark port has it. docs/engines.md describes it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from reference_kernels.codebook import lloyd_max, nearest, rotation
from reference_kernels.codecs import LLOYD_MAX_DISTORTION, from_bytes, to_bytes
from reference_kernels.oracle import pack, unpack

BITS = 4


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(frozen=True)
class Spark:
    """Outlier channels in bfloat16, the others' codes, and their float16 norm, which may lie at an odd offset.

    The other channels are padded to a power of two and rotated, but only as many coordinates are kept as there were
    channels. What that loses is a fault of the format, so `distortion` does not allow for it.
    """

    head_size: int
    seed: int
    outliers: tuple[int, ...] = ()  # ascending; they are not in the slot

    def __str__(self) -> str:
        return f"Spark's slot with {len(self.outliers)} outliers"

    @property
    def _others(self) -> list[int]:
        return [channel for channel in range(self.head_size) if channel not in self.outliers]

    @property
    def codes_at(self) -> int:
        return 2 * len(self.outliers)

    @property
    def norm_at(self) -> int:
        return self.codes_at + math.ceil(len(self._others) * BITS / 8)

    @property
    def size(self) -> int:
        return _power_of_two(self.norm_at + 2)

    @property
    def distortion(self) -> float:
        return LLOYD_MAX_DISTORTION[BITS] * len(self._others) / self.head_size

    def _constants(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The kept corner of the rotation, and the levels."""
        count = len(self._others)
        width = _power_of_two(count)
        draws = torch.randint(0, 2, (width, 1), generator=torch.Generator().manual_seed(self.seed), dtype=torch.float32)
        corner = ((2 * draws - 1) * rotation(width))[:count, :count]
        return corner.to(device), lloyd_max(BITS).to(device) / math.sqrt(width)

    def encode(self, x: Tensor) -> Tensor:
        (corner, levels), others = self._constants(x.device), x[..., self._others]
        codes = nearest(normalize(others, dim=-1, eps=1e-300) @ corner, levels)
        fields = [pack(pad(codes, (0, codes.shape[-1] % 2)), BITS), to_bytes(others.norm(dim=-1, keepdim=True))]
        if self.outliers:
            fields.insert(0, to_bytes(x[..., list(self.outliers)], torch.bfloat16))
        return pad(torch.cat(fields, -1), (0, self.size - self.norm_at - 2))

    def decode(self, rows: Tensor) -> Tensor:
        corner, levels = self._constants(rows.device)
        codes = unpack(rows[..., self.codes_at : self.norm_at], BITS)[..., : len(corner)]
        x = corner.new_empty(*rows.shape[:-1], self.head_size)
        x[..., self._others] = from_bytes(rows[..., self.norm_at : self.norm_at + 2]) * levels[codes] @ corner.T
        if self.outliers:
            x[..., list(self.outliers)] = from_bytes(rows[..., : self.codes_at], torch.bfloat16)
        return x
