"""The error that theory gives each quantizer on Gaussian vectors, as a share of their energy."""

import math

from torch import Tensor

from reference_kernels.formats import SlotFormat
from tqconf.checks.limits import assert_within

# Max (1960). The paper rounds these to 0.03 and 0.009, which a perfect quantizer exceeds.
LLOYD_MAX_DISTORTION = {3: 0.034548, 4: 0.009501}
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


def assert_key_distortion(stored: Tensor, keys: Tensor, fmt: SlotFormat) -> None:
    """Each key counts alike, whatever its size.

    A unit vector's coordinates have lighter tails than a Gaussian, which takes up to 4.4 / head_size off the error.
    Squared errors deviate by up to 3 times their mean, and five standard errors are allowed.
    """
    found = float(((stored - keys.double()).square().sum(-1) / keys.double().square().sum(-1)).mean())
    expected = key_distortion(fmt)
    margin = expected * (4.4 / fmt.head_size + 5 * 3 / math.sqrt(keys.numel()))
    clipped = stored.abs().max() <= E4B15_MAX < keys.abs().max()
    assert_within("key distortion", found, expected, margin, "keys-clipped" if clipped else "mismatch")
