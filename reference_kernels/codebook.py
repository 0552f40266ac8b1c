"""The constants of the key quantizer: the rotation, and the levels that a code can stand for.

They are cached, so they name their device: an engine may build its model with another default.
"""

import math
from functools import cache
from itertools import pairwise
from statistics import NormalDist

import torch
from torch import Tensor

from reference_kernels.formats import SlotFormat


@cache
def rotation(size: int) -> Tensor:
    """A symmetric orthonormal matrix, so its own inverse: Sylvester's Hadamard matrix for a power of two.

    Any other size is odd * 2^n, and starts the doubling from the Hartley matrix of its odd factor.
    """
    odd = size // (size & -size)
    index = torch.arange(odd, dtype=torch.float64, device="cpu")
    angle = 2 * math.pi * torch.outer(index, index) / odd
    matrix = angle.cos() + angle.sin()
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / math.sqrt(size)


@cache
def lloyd_max(bits: int) -> Tensor:
    """The 2^bits levels with the least squared error on a unit Gaussian, ascending."""
    normal = NormalDist()
    levels = [normal.inv_cdf((i + 0.5) / 2**bits) for i in range(2**bits)]
    moved = math.inf
    while moved > 1e-12:
        edges = [-math.inf, *((a + b) / 2 for a, b in pairwise(levels)), math.inf]
        means = [(normal.pdf(a) - normal.pdf(b)) / (normal.cdf(b) - normal.cdf(a)) for a, b in pairwise(edges)]
        moved = max(abs(new - old) for new, old in zip(means, levels, strict=True))
        levels = means
    return torch.tensor(levels, dtype=torch.float64, device="cpu")


@cache
def fp8_levels(bias: int) -> Tensor:
    """The value of each byte read as a sign, 4 exponent bits and 3 mantissa bits. All ones is NaN."""
    byte = torch.arange(128, dtype=torch.float64, device="cpu")
    exponent, mantissa = byte // 8, byte % 8
    size = torch.where(exponent > 0, 1 + mantissa / 8, mantissa / 4) * 2 ** (exponent - bias)
    size[-1] = math.nan
    return torch.cat([size, -size])


def key_levels(fmt: SlotFormat) -> Tensor:
    """What each key code stands for: an element of the key, or of its rotated direction."""
    if fmt.fp8_keys:
        return fp8_levels(fmt.fp8_bias)
    return lloyd_max(fmt.key_bits) / math.sqrt(fmt.head_size)


def nearest(x: Tensor, levels: Tensor) -> Tensor:
    """The index of the level nearest to each element. NaN levels are never chosen."""
    ascending, code = levels.to(x.device).sort()
    ascending, code = ascending[~ascending.isnan()], code[~ascending.isnan()]
    return code[torch.bucketize(x.contiguous(), (ascending[1:] + ascending[:-1]) / 2, right=True)]
