"""Judge vLLM's layout, field by field."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.codebook import key_levels
from reference_kernels.formats import SlotFormat
from tqconf.attention.checks.distortion import assert_distortion, key_distortion, value_distortion
from tqconf.attention.checks.output import Expectation, expect, unit_roundoff
from tqconf.outcomes.measurements import assert_at_most, assert_within
from tqconf.spec.attention import Layer

# In standard deviations. Lloyd's iteration converges slowly, and a level this far off adds 0.04% to the distortion.
LEVEL_TOLERANCE = 2e-3

HALF_ULP = 2**-10  # float16's largest relative step: a field may be either neighbour of the exact number
HALF_TINIEST = 2**-24
E4B15_MAX = 1.75


def _assert_close(field: str, excess: Tensor, allowed: Tensor) -> None:
    wrong = ~(excess <= allowed)
    if wrong.any():
        token, head, *_ = wrong.nonzero()[0].tolist()
        hint = f"out of {wrong.numel()}, first at token {token}, head {head}"
        assert_at_most(f"wrong {field}", int(wrong.sum()), 0, "wrong-bytes", hint)


def _threshold_slack(coordinates: Tensor, fmt: SlotFormat, dtype: torch.dtype) -> Tensor:
    """Return how near to a threshold a coordinate must be for either code to be right."""
    if fmt.fp8_keys:  # a cast may go through float16 first
        return HALF_ULP * (coordinates.abs() + 2**-6)
    sigma = 1 / math.sqrt(fmt.head_size)  # the rotation may round its input and its output to the keys' dtype
    return LEVEL_TOLERANCE * sigma + 2 * unit_roundoff(dtype) * (coordinates.abs() + sigma)


def assert_stored(slots: Tensor, keys: Tensor, values: Tensor, fmt: SlotFormat) -> None:
    """Check that each scalar is the exact one, rounded, and each code the nearest, but for rounding at a threshold."""
    got, exact = oracle.read_fields(slots, fmt), oracle.quantize(keys, values, fmt)

    scalars = {
        "value steps": (got.value_step, exact.value_step),
        "value minimums": (got.value_minimum, exact.value_minimum),
    }
    if not fmt.fp8_keys:
        scalars["key norms"] = got.key_norm, exact.key_norm
    for field, (stored, wanted) in scalars.items():
        _assert_close(field, (stored - wanted).abs(), HALF_ULP * wanted.abs() + HALF_TINIEST)

    coordinates = oracle.key_coordinates(keys, fmt)
    levels = key_levels(fmt).to(slots.device)
    detour = (levels[got.key_codes] - coordinates).abs() - (levels[exact.key_codes] - coordinates).abs()
    meaningless = (exact.key_norm == 0) & (not fmt.fp8_keys)  # a zero key has no direction
    _assert_close("key codes", detour.masked_fill(meaningless, 0), 2 * _threshold_slack(coordinates, fmt, keys.dtype))

    # Codes may be chosen for the exact step and minimum, or for the rounded ones.
    top = 2**fmt.value_bits - 1
    rounding = HALF_ULP / 2 * (exact.value_minimum.abs() + top * exact.value_step) + top * HALF_TINIEST
    distance = (exact.value_minimum + exact.value_step * got.value_codes - values.double()).abs()
    _assert_close("value codes", distance, exact.value_step / 2 + rounding)


@dataclass(frozen=True)
class VllmSlots:
    """The `CacheFormat` of vLLM's layout, which docs/own-kernels.md describes."""

    slot: SlotFormat

    def encode(self, keys: Tensor, values: Tensor) -> Tensor:
        return oracle.encode(keys, values, self.slot)

    def expect(self, queries: Tensor, slots: Tensor, layer: Layer) -> Expectation:
        return expect(queries, *oracle.decode(slots, self.slot), layer)

    def storable(self, x: Tensor) -> Tensor:
        return x  # a slot saturates

    def assert_stored(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        assert_stored(slots, keys, values, self.slot)

    def assert_distortion(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        stored_keys, stored_values = oracle.decode(slots, self.slot)
        found = float((stored_values - values.double()).square().sum() / values.double().square().sum())
        expected = value_distortion(values, self.slot)
        # A squared error of a uniform quantizer deviates by 0.9 of its mean. Allow five standard errors, and 1% more.
        assert_within("value distortion", found, expected, expected * (0.01 + 5 * 0.9 / math.sqrt(values.numel())))
        symptom = "keys-clipped" if stored_keys.abs().max() <= E4B15_MAX < keys.abs().max() else "mismatch"
        assert_distortion("key distortion", stored_keys, keys, key_distortion(self.slot), symptom)
