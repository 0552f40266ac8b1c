"""The two quantizers of the TurboQuant paper (arXiv 2504.19874), as round trips in plain torch.

The serving format differs from both: it has a fixed rotation, corrects norms and leaves QJL out.
"""

import math

import torch
from torch import Tensor

from reference_kernels.codebook import lloyd_max, nearest


def mse_round_trip(x: Tensor, bits: int, generator: torch.Generator) -> Tensor:
    """Rotate at random, then take each coordinate's nearest level. Inner products shrink by the error."""
    size = x.shape[-1]
    rotation, _ = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=x.dtype))
    levels = lloyd_max(bits).to(x.dtype) / math.sqrt(size)
    norm = x.norm(dim=-1, keepdim=True)
    return norm * levels[nearest(x / norm @ rotation, levels)] @ rotation.T


def qjl_round_trip(x: Tensor, generator: torch.Generator) -> Tensor:
    """Keep the signs of a Gaussian projection: one bit for each coordinate, and no bias."""
    size = x.shape[-1]
    projection = torch.randn(size, size, generator=generator, dtype=x.dtype)
    return math.sqrt(math.pi / 2) / size * x.norm(dim=-1, keepdim=True) * (x @ projection).sign() @ projection.T


def inner_product_round_trip(x: Tensor, bits: int, generator: torch.Generator) -> Tensor:
    """Spend the last bit on QJL of what the others missed, which makes inner products unbiased."""
    coarse = mse_round_trip(x, bits - 1, generator) if bits > 1 else torch.zeros_like(x)
    return coarse + qjl_round_trip(x - coarse, generator)
