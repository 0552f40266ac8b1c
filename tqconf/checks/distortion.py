"""The error that theory gives each quantizer on Gaussian vectors, as a share of their energy."""

import math

from torch import Tensor

from reference_kernels.codecs import LLOYD_MAX_DISTORTION
from reference_kernels.formats import SlotFormat
from tqconf.checks.limits import assert_within

# Rounding to 3 mantissa bits, with log-uniform mantissas: (1/8)^2 / 12, times the mean of 1/m^2 over [1, 2).
FP8_DISTORTION = (1 / 8) ** 2 / 12 * 3 / (8 * math.log(2))
E4B15_MAX = 1.75


def key_distortion(fmt: SlotFormat) -> float:
    return FP8_DISTORTION if fmt.fp8_keys else LLOYD_MAX_DISTORTION[fmt.key_bits]


def value_distortion(values: Tensor, fmt: SlotFormat) -> float:
    """A twelfth of the squared step for each element, except the minimum and maximum, which are exact."""
    values = values.double()
    step = (values.amax(-1) - values.amin(-1)) / (2**fmt.value_bits - 1)
    return float((step.square() / 12 * (fmt.head_size - 2)).sum() / values.square().sum())


def assert_value_distortion(stored: Tensor, values: Tensor, fmt: SlotFormat) -> None:
    """A squared error of a uniform quantizer deviates by 0.9 of its mean. Five standard errors, and 1% more."""
    found = float((stored - values.double()).square().sum() / values.double().square().sum())
    expected = value_distortion(values, fmt)
    assert_within("value distortion", found, expected, expected * (0.01 + 5 * 0.9 / math.sqrt(values.numel())))


def assert_distortion(what: str, stored: Tensor, exact: Tensor, expected: float, symptom: str) -> None:
    """Each vector counts alike, whatever its size.

    A unit vector's coordinates have lighter tails than a Gaussian, which takes up to 4.4 / head_size off the error.
    Squared errors deviate by up to 3 times their mean, and five standard errors are allowed.
    """
    found = float(((stored - exact.double()).square().sum(-1) / exact.double().square().sum(-1)).mean())
    margin = expected * (4.4 / exact.shape[-1] + 5 * 3 / math.sqrt(exact.numel()))
    assert_within(what, found, expected, margin, symptom)


def assert_key_distortion(stored: Tensor, keys: Tensor, fmt: SlotFormat) -> None:
    clipped = stored.abs().max() <= E4B15_MAX < keys.abs().max()
    assert_distortion("key distortion", stored, keys, key_distortion(fmt), "keys-clipped" if clipped else "mismatch")
