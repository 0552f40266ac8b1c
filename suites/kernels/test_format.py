"""The bytes in a slot, and the constants behind them."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reference_kernels import oracle
from reference_kernels.codebook import lloyd_max, rotation
from reference_kernels.formats import PRESETS
from tqconf.attention.cache import Placement
from tqconf.attention.checks.output import unit_roundoff
from tqconf.attention.checks.slots import LEVEL_TOLERANCE
from tqconf.attention.drivers import Drivers
from tqconf.outcomes.measurements import assert_at_most, assert_within, note
from tqconf.plugin.markers import by_preset, needs, requirement
from tqconf.spec.attention import Layer
from tqconf.spec.needs import Need
from tqconf.spec.properties import check_property

SLOT_BYTES = {  # by head size
    "k8v4": {64: 100, 128: 196, 256: 388},
    "4bit_nc": {64: 70, 128: 134, 256: 262},
    "k3v4_nc": {64: 62, 128: 118, 256: 230},
    "3bit_nc": {64: 54, 128: 102, 256: 198},
}
# A score that is read back is the logarithm of a ratio of two outputs, each rounded twice: as weight and as output.
READOUT_ERROR = 4 * unit_roundoff(torch.float16)


@requirement("KER-1")
@needs(Need.VLLM_SLOTS)
@by_preset("preset", PRESETS)
def test_slot_size(drivers: Drivers, preset: str) -> None:
    for head_size, expected in SLOT_BYTES[preset].items():
        slot_bytes = drivers.kernels(Layer(preset, head_size)).kernels.slot_bytes

        note(f"compression at head size {head_size}", f"{4 * head_size / slot_bytes:.2f}")
        assert_within(f"slot bytes at head size {head_size}", slot_bytes, expected, 0, "slot-size")


@requirement("KER-2")
@needs(Need.VLLM_SLOTS)
@by_preset("preset", ["4bit_nc", "3bit_nc"])
def test_decode_uses_the_lloyd_max_levels(drivers: Drivers, preset: str) -> None:
    """Key j has code j in its first rotated coordinate and the top code elsewhere. The query picks out the first."""
    driver = drivers.kernels(Layer(preset))
    layer, size = driver.layer, driver.layer.head_size
    fmt = driver.observe_slot_format()
    levels = lloyd_max(fmt.key_bits).to(drivers.device)
    values = driver.one_hot_values(len(levels) + 1)
    fields = oracle.quantize(torch.ones_like(values), values, fmt)
    codes, norms = torch.full_like(fields.key_codes, len(levels) - 1), torch.full_like(fields.key_norm, 32)
    codes[:-1, :, 0], norms[-1] = torch.arange(len(levels))[:, None], 0
    context = oracle.write_fields(replace(fields, key_codes=codes, key_norm=norms), fmt)
    query = (16 * rotation(size)[0]).to(drivers.device, layer.dtype)

    scores = driver.read_scores(query.expand(1, layer.query_heads, size), context)[0, 0]

    # Norm correction hides the levels' common factor, so it is fitted. KER-4 pins it through the thresholds.
    cosine = scores / (32 * query.double().norm() * layer.scoring.scale)
    found = cosine / (1 - cosine.square()).sqrt()
    found *= found @ levels / (found @ found)
    readout = READOUT_ERROR * float(levels[-1] / scores[-1])
    assert_at_most(
        "largest level error, in deviations,", float((found - levels).abs().max()), LEVEL_TOLERANCE + abs(readout)
    )


@requirement("KER-3")
@needs(Need.VLLM_SLOTS)
@pytest.mark.parametrize("head_size", [64, 128, pytest.param(256, marks=needs(Need.GPU))])
def test_rotation_is_orthonormal(drivers: Drivers, head_size: int) -> None:
    """A rotated basis vector has equal coordinates, so it is stored without error, and must score as q_i does."""
    driver = drivers.kernels(Layer(head_size=head_size))
    layer = driver.layer
    keys = (8 * torch.eye(head_size, dtype=layer.dtype, device=drivers.device)).view(-1, layer.kv_heads, head_size)
    queries = (driver.inputs.normal(1, layer.query_heads, head_size) / (8 * layer.scoring.scale)).to(layer.dtype)

    scores = driver.scores(queries, keys)

    exact = torch.einsum("qhd,khd->qhk", queries.double(), oracle.per_query_head(keys, layer.query_heads))
    error = (scores - exact * layer.scoring.scale).square().mean().sqrt()
    assert_at_most("error of unit-sized scores", float(error), READOUT_ERROR)


@requirement("KER-4")
@by_preset(
    ("preset", "head_size", "kv_heads", "page_size", "dtype", "strided"),
    [
        ("k8v4", 64, 3, 32, torch.bfloat16, True),
        ("k8v4", 256, 1, 2080, torch.float16, False),
        ("4bit_nc", 64, 1, 4128, torch.float16, True),
        ("4bit_nc", 256, 3, 16, torch.bfloat16, False),
        ("k3v4_nc", 256, 3, 32, torch.float16, True),
        ("k3v4_nc", 128, 1, 16, torch.bfloat16, False),
        ("3bit_nc", 64, 3, 2080, torch.float16, False),
        ("3bit_nc", 256, 1, 128, torch.bfloat16, True),
    ],
)
def test_stored_fields(
    drivers: Drivers, preset: str, head_size: int, kv_heads: int, page_size: int, dtype: torch.dtype, strided: bool
) -> None:
    layer = Layer(preset, head_size, kv_heads, kv_heads, page_size, dtype)
    driver = drivers.kernels(layer, Placement(strided=strided, slots_dtype=torch.int32 if strided else torch.int64))
    keys, values = driver.inputs.vectors(67), driver.inputs.vectors(67)

    driver.assert_stores(keys, values)


@requirement("KER-4")
@needs(Need.VLLM_SLOTS)
@by_preset("preset", ["4bit_nc", "3bit_nc"])
def test_any_codes_survive_packing_and_unpacking(drivers: Drivers, preset: str) -> None:
    driver = drivers.kernels(Layer(preset))
    layer, fmt = driver.layer, driver.observe_slot_format()
    top = 2**fmt.value_bits - 1
    queries, other = driver.inputs.queries(1), driver.contexts([1])[0]

    @given(st.lists(st.integers(0, top), min_size=1, max_size=24))
    def round_trip(pattern: list[int]) -> None:
        codes = torch.tensor(pattern * layer.head_size)[: layer.head_size]
        codes[-2:] = torch.tensor([0, top])
        direction = lloyd_max(fmt.key_bits)[codes] @ rotation(layer.head_size)
        key, value = (
            x.to(drivers.device, layer.dtype).expand(1, layer.kv_heads, -1) for x in (direction, codes / math.e)
        )

        slots = driver.assert_stores(key, value)

        driver.assert_decodes([torch.cat([slots, other])], queries)

    check_property(round_trip, examples=8, seed=drivers.seed)
