"""Do these cache bytes hold the right fields for these keys and values?"""

import math

import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.codebook import key_levels
from reference_kernels.formats import SlotFormat
from tqconf.checks.attention import unit_roundoff
from tqconf.checks.limits import assert_at_most

# In standard deviations. Lloyd's iteration converges slowly, and a level this far off adds 0.04% to the distortion.
LEVEL_TOLERANCE = 2e-3

HALF_ULP = 2**-10  # float16's largest relative step: a field may be either neighbour of the exact number
HALF_TINIEST = 2**-24


def _assert_close(field: str, excess: Tensor, allowed: Tensor) -> None:
    wrong = ~(excess <= allowed)
    if wrong.any():
        token, head, *_ = wrong.nonzero()[0].tolist()
        hint = f"out of {wrong.numel()}, first at token {token}, head {head}"
        assert_at_most(f"wrong {field}", int(wrong.sum()), 0, "wrong-bytes", hint)


def _threshold_slack(coordinates: Tensor, fmt: SlotFormat, dtype: torch.dtype) -> Tensor:
    """How near to a threshold a coordinate must be for either code to be right."""
    if fmt.fp8_keys:  # a cast may go through float16 first
        return HALF_ULP * (coordinates.abs() + 2**-6)
    sigma = 1 / math.sqrt(fmt.head_size)  # the rotation may round its input and its output to the keys' dtype
    return LEVEL_TOLERANCE * sigma + 2 * unit_roundoff(dtype) * (coordinates.abs() + sigma)


def assert_stored(slots: Tensor, keys: Tensor, values: Tensor, fmt: SlotFormat) -> None:
    """Every code is the nearest one, except within rounding of a threshold; every scalar is the exact one, rounded."""
    got, exact = oracle.read_fields(slots, fmt), oracle.quantize(keys, values, fmt)

    scalars = {
        "value steps": (got.value_step, exact.value_step),
        "value minimums": (got.value_minimum, exact.value_minimum),
    }
    if not fmt.fp8_keys:
        scalars["key norms"] = got.key_norm, exact.key_norm
    for field, (stored, wanted) in scalars.items():
        _assert_close(field, (stored - wanted).abs(), HALF_ULP * wanted.abs() + HALF_TINIEST)

    coordinates, levels = oracle.key_coordinates(keys, fmt), key_levels(fmt).to(slots.device)
    detour = (levels[got.key_codes] - coordinates).abs() - (levels[exact.key_codes] - coordinates).abs()
    meaningless = (exact.key_norm == 0) & (not fmt.fp8_keys)  # a zero key has no direction
    _assert_close("key codes", detour.masked_fill(meaningless, 0), 2 * _threshold_slack(coordinates, fmt, keys.dtype))

    # Codes may be chosen for the exact step and minimum, or for the rounded ones.
    top = 2**fmt.value_bits - 1
    rounding = HALF_ULP / 2 * (exact.value_minimum.abs() + top * exact.value_step) + top * HALF_TINIEST
    distance = (exact.value_minimum + exact.value_step * got.value_codes - values.double()).abs()
    _assert_close("value codes", distance, exact.value_step / 2 + rounding)
