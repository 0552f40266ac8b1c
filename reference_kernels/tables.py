"""The format's constants as the kernels take them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from reference_kernels.codebook import key_levels, lloyd_max, rotation
from reference_kernels.formats import E4M3_BIAS, SlotFormat


@dataclass(frozen=True)
class Tables:
    rotation: Tensor  # float32 [head_size, head_size]
    thresholds: Tensor  # float32, the midpoints between levels


def _require_e4m3(fmt: SlotFormat) -> None:
    if fmt.fp8_bias != E4M3_BIAS:
        raise ValueError("the reference kernels keep 8-bit keys as e4m3 on every architecture")


@cache
def tables(fmt: SlotFormat, device: torch.device) -> Tables:
    """Uploaded on first use, so run a kernel once before capturing it in a graph."""
    _require_e4m3(fmt)
    levels = key_levels(fmt)
    return Tables(
        rotation=rotation(fmt.head_size).to(device, torch.float32),
        thresholds=((levels[1:] + levels[:-1]) / 2).to(device, torch.float32),
    )


def level_bytes(fmt: SlotFormat) -> tuple[int, ...] | None:
    """The top eight levels as float16, in four words: two of low bytes, then two of high bytes.

    They are for a unit Gaussian, since norm correction cancels any common factor.
    """
    _require_e4m3(fmt)
    if fmt.fp8_keys:
        return None
    planes = lloyd_max(fmt.key_bits)[-8:].half().view(torch.uint8).view(8, 2).T
    return tuple(planes.contiguous().view(torch.uint32).flatten().tolist())
