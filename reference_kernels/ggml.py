"""The cache types of llama.cpp and its TurboQuant forks. docs/engines.md describes them."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from reference_kernels.codebook import lloyd_max, nearest, rotation
from reference_kernels.codecs import LLOYD_MAX_DISTORTION, from_bytes, to_bytes
from reference_kernels.oracle import pack, unpack

GROUP = 128  # elements that are rotated together, and share a scale
BLOCK = 32  # of the types from q4_0 to q8_0
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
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


def _pack_block(codes: Tensor, bits: int) -> Tensor:
    """Byte j has four bits of element j and of element j + 16. A plane of fifth bits, if any, goes before them."""
    low, high = (codes & 15).to(torch.uint8).chunk(2, -1)
    return torch.cat([pack(codes >> 4, 1), low | high << 4], -1) if bits == 5 else low | high << 4


def _unpack_block(data: Tensor, bits: int) -> Tensor:
    nibbles = data[..., -BLOCK // 2 :]
    codes = torch.cat([nibbles & 15, nibbles >> 4], -1).long()
    return codes | unpack(data[..., : BLOCK // 8], 1) << 4 if bits == 5 else codes


@dataclass(frozen=True)
class Uniform:
    """q4_0, q5_0 or q8_0: a float16 step for each block, and whole numbers of steps."""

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
        return 127 if self.bits == 8 else -(2 ** (self.bits - 1))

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
        codes = (steps - self._largest).clamp(max=2**self.bits - 1).long()
        return torch.cat([to_bytes(step), _pack_block(codes, self.bits)], -1).flatten(-2)

    def decode(self, rows: Tensor) -> Tensor:
        blocks = rows.unflatten(-1, (self.head_size // BLOCK, -1))
        data = blocks[..., 2:]
        steps = from_bytes(data, torch.int8) if self.bits == 8 else _unpack_block(data, self.bits) + self._largest
        return (from_bytes(blocks[..., :2]) * steps).flatten(-2)


@dataclass(frozen=True)
class Affine:
    """q4_1 or q5_1: a float16 step and minimum for each block, and whole numbers of steps above the minimum."""

    head_size: int
    bits: int

    def __str__(self) -> str:
        return f"q{self.bits}_1"

    @property
    def size(self) -> int:
        return self.head_size // BLOCK * (4 + BLOCK * self.bits // 8)

    @property
    def distortion(self) -> float:
        """A twelfth of the squared step, for all but the two extremes, whose squared distance is 17.6 on average."""
        return 17.6 / (2**self.bits - 1) ** 2 / 12 * (BLOCK - 2) / BLOCK

    def encode(self, x: Tensor) -> Tensor:
        blocks = x.unflatten(-1, (-1, BLOCK))
        low, high = blocks.aminmax(dim=-1, keepdim=True)
        step = (high - low) / (2**self.bits - 1)
        codes = ((blocks - low) / step + 0.5).nan_to_num().long()
        return torch.cat([to_bytes(step), to_bytes(low), _pack_block(codes, self.bits)], -1).flatten(-2)

    def decode(self, rows: Tensor) -> Tensor:
        blocks = rows.unflatten(-1, (self.head_size // BLOCK, -1))
        step, low = from_bytes(blocks[..., :4]).chunk(2, -1)
        return (low + step * _unpack_block(blocks[..., 4:], self.bits)).flatten(-2)


@dataclass(frozen=True)
class Float:
    """f32, f16 or bf16."""

    head_size: int
    name: str

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return self.head_size * FLOATS[self.name].itemsize

    @property
    def distortion(self) -> float:
        """A twelfth of the squared step, times the mean of 1/m^2 over log-uniform mantissas m."""
        return torch.finfo(FLOATS[self.name]).eps ** 2 / 12 * 3 / (8 * math.log(2))

    def encode(self, x: Tensor) -> Tensor:
        return to_bytes(x, FLOATS[self.name])

    def decode(self, rows: Tensor) -> Tensor:
        return from_bytes(rows, FLOATS[self.name])


Known = Turbo | Uniform | Affine | Float


@dataclass(frozen=True)
class Padded:
    """A head that is filled up with zeros, as the forks do to make whole groups."""

    inner: Known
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


def codec(name: str, block: int, block_bytes: int, head_size: int) -> Known | None:
    """A type's id differs from fork to fork, and so does its block. None for a layout that is not known."""
    layouts: list[tuple[int, Known]] = [
        *((1, Float(head_size, kind)) for kind in FLOATS),
        *((BLOCK, Uniform(BLOCK, bits)) for bits in (4, 5, 8)),
        *((BLOCK, Affine(BLOCK, bits)) for bits in (4, 5)),
        *((GROUP, Turbo(GROUP, bits, GROUP, reserved)) for bits in (2, 3, 4) for reserved in (0, 2)),
        *((BLOCK, Turbo(GROUP, bits, BLOCK)) for bits in (2, 3, 4)),
    ]
    for its_block, layout in layouts:
        if (str(layout), its_block, layout.size * its_block // layout.head_size) == (name, block, block_bytes):
            return replace(layout, head_size=head_size)
    return None
