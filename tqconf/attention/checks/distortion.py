"""The error that theory gives each quantizer on Gaussian vectors, as a share of their energy."""

import math

from torch import Tensor

from reference_kernels.codecs import LLOYD_MAX_DISTORTION
from reference_kernels.formats import SlotFormat
from tqconf.outcomes.measurements import assert_within

# Rounding to 3 mantissa bits, with log-uniform mantissas: (1/8)^2 / 12, times the mean of 1/m^2 over [1, 2).
FP8_DISTORTION = (1 / 8) ** 2 / 12 * 3 / (8 * math.log(2))


def key_distortion(fmt: SlotFormat) -> float:
    return FP8_DISTORTION if fmt.fp8_keys else LLOYD_MAX_DISTORTION[fmt.key_bits]


def value_distortion(values: Tensor, fmt: SlotFormat) -> float:
    """Return theory's error: a twelfth of the squared step for each element but the exact minimum and maximum."""
    values = values.double()
    step = (values.amax(-1) - values.amin(-1)) / (2**fmt.value_bits - 1)
    return float((step.square() / 12 * (fmt.head_size - 2)).sum() / values.square().sum())


def assert_distortion(what: str, stored: Tensor, exact: Tensor, expected: float, symptom: str) -> None:
    """Check the mean relative error of vectors against theory's. Each vector counts alike, whatever its size.

    A unit vector's coordinates have lighter tails than a Gaussian, which takes up to 4.4 / head_size off the error.
    Squared errors deviate by up to 3 times their mean, and five standard errors are allowed.
    """
    found = float(((stored - exact.double()).square().sum(-1) / exact.double().square().sum(-1)).mean())
    margin = expected * (4.4 / exact.shape[-1] + 5 * 3 / math.sqrt(exact.numel()))
    assert_within(what, found, expected, margin, symptom)
