"""The cache types of llama.cpp and its TurboQuant forks. docs/engines.md describes them."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from reference_kernels.codebook import lloyd_max, nearest, rotation
from reference_kernels.codecs import LLOYD_MAX_DISTORTION, from_bytes, to_bytes
from reference_kernels.oracle import pack, unpack

GROUP = 128  # elements that are rotated together, and share a scale
BLOCK = 32  # of q4_0 and q8_0
# A set bit is a negative sign, before and after the Hadamard transform. All forks and layers share them.
SIGNS = "59036ae44959f842bb3bc6a4a950f249", "90eeac16dc8f623f7a35a5b76265a5be"


@cache
def turbo_rotation() -> Tensor:
    """For row vectors: `x @ turbo_rotation()`."""
    before, after = (1 - 2 * unpack(torch.tensor(list(bytes.fromhex(mask)), dtype=torch.uint8), 1) for mask in SIGNS)
    return before[:, None] * rotation(GROUP) * after


@dataclass(frozen=True)
class Turbo:
    """turbo2, turbo3 or turbo4.

    A block is a float16 scale, `reserved` zero bytes, and its codes. Blocks of 32 repeat their group's scale.
    """

    head_size: int
    bits: int
    block: int = GROUP
    reserved: int = 0
    table: tuple[float, ...] | None = None  # a build's own levels; None for Lloyd-Max's

    def __str__(self) -> str:
        return f"turbo{self.bits}"

    @property
    def block_bytes(self) -> int:
        return 2 + self.reserved + self.block * self.bits // 8

    @property
    def size(self) -> int:
        return self.head_size // self.block * self.block_bytes

    @property
    def distortion(self) -> float:
        return LLOYD_MAX_DISTORTION[self.bits]

    @property
    def levels(self) -> Tensor:
        return torch.tensor(self.table, dtype=torch.float64) if self.table else lloyd_max(self.bits) / math.sqrt(GROUP)

    def write(self, scales: Tensor, codes: Tensor) -> Tensor:
        """Rows from scales [..., groups, 1] and codes [..., groups, GROUP]. turbo3 keeps each code's top bit apart."""
        codes = codes.unflatten(-1, (-1, self.block))
        head = pad(to_bytes(scales[..., None].expand(*codes.shape[:-1], 1)), (0, self.reserved))
        planes = [pack(codes & 3, 2), pack(codes >> 2, 1)] if self.bits == 3 else [pack(codes, self.bits)]
        return torch.cat([head, *planes], -1).flatten(-3)

    def encode(self, x: Tensor) -> Tensor:
        """The scale has the norm correction in it."""
        groups = x.unflatten(-1, (-1, GROUP))
        codes = nearest(normalize(groups, dim=-1, eps=1e-300) @ turbo_rotation(), self.levels)
        return self.write(groups.norm(dim=-1, keepdim=True) / self.levels[codes].norm(dim=-1, keepdim=True), codes)

    def decode(self, rows: Tensor) -> Tensor:
        blocks = rows.unflatten(-1, (-1, self.block_bytes))
        data, low = blocks[..., 2 + self.reserved :], self.block // 4
        codes = (
            unpack(data[..., :low], 2) | unpack(data[..., low:], 1) << 2 if self.bits == 3 else unpack(data, self.bits)
        )
        groups = (from_bytes(blocks[..., :2]) * self.levels[codes]).flatten(-2).unflatten(-1, (-1, GROUP))
        return (groups @ turbo_rotation().T).flatten(-2)


@dataclass(frozen=True)
class Uniform:
    """q4_0 or q8_0: a float16 step for each block, and whole numbers of steps."""

    head_size: int
    bits: int

    def __post_init__(self) -> None:
        if self.head_size % BLOCK:
            raise ValueError(f"head size {self.head_size} is not a multiple of {BLOCK}")

    def __str__(self) -> str:
        return f"q{self.bits}_0"

    @property
    def size(self) -> int:
        return self.head_size // BLOCK * (2 + BLOCK * self.bits // 8)

    @property
    def _largest(self) -> int:
        """The steps that a block's largest element gets."""
        return 127 if self.bits == 8 else -8

    @property
    def distortion(self) -> float:
        """A twelfth of the squared step, for all but the largest element, whose square is 5.7 on average."""
        return 5.7 / self._largest**2 / 12 * (BLOCK - 1) / BLOCK

    def encode(self, x: Tensor) -> Tensor:
        blocks = x.unflatten(-1, (-1, BLOCK))
        peak = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
        step = (peak.abs() if self.bits == 8 else peak) / self._largest
        steps = (blocks / step + 0.5).nan_to_num().floor()
        if self.bits == 8:
            return torch.cat([to_bytes(step), to_bytes(steps, torch.int8)], -1).flatten(-2)
        low, high = (steps.clamp(max=7) + 8).to(torch.uint8).chunk(2, -1)
        return torch.cat([to_bytes(step), low | high << 4], -1).flatten(-2)

    def decode(self, rows: Tensor) -> Tensor:
        blocks = rows.unflatten(-1, (self.head_size // BLOCK, -1))
        data = blocks[..., 2:]
        steps = from_bytes(data, torch.int8) if self.bits == 8 else torch.cat([data & 15, data >> 4], -1).double() - 8
        return (from_bytes(blocks[..., :2]) * steps).flatten(-2)


@dataclass(frozen=True)
class Padded:
    """A head that is filled up with zeros, as the forks do to make whole groups."""

    inner: Turbo | Uniform
    head_size: int

    def __str__(self) -> str:
        return str(self.inner)

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def distortion(self) -> float:
        """A rotation spreads the error over the padding too."""
        return self.inner.distortion * (self.head_size / self.inner.head_size if isinstance(self.inner, Turbo) else 1)

    def encode(self, x: Tensor) -> Tensor:
        return self.inner.encode(pad(x, (0, self.inner.head_size - self.head_size)))

    def decode(self, rows: Tensor) -> Tensor:
        return self.inner.decode(rows)[..., : self.head_size]


def codec(name: str, block: int, block_bytes: int, head_size: int) -> Turbo | Uniform | None:
    """A type's id differs from fork to fork, and so does its block. None for a layout that is not known."""
    if name in ("q4_0", "q8_0"):
        bits = int(name[1])
        return Uniform(head_size, bits) if (block, block_bytes) == (BLOCK, Uniform(BLOCK, bits).size) else None
    layouts = [Turbo(head_size, int(name[-1]), *shape) for shape in ((GROUP, 0), (GROUP, 2), (BLOCK, 0))]
    return next((one for one in layouts if (one.block, one.block_bytes) == (block, block_bytes)), None)
