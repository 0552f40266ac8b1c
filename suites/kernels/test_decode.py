"""Decode against float64 attention over the decoded cache bytes, at awkward shapes.

Every case has shuffled pages, poisoned unused slots, and heads with both flat and peaked softmax. The tables
cover pairs of factors, not their product.
"""

import pytest
import torch

from tqconf.attention.cache import Placement
from tqconf.attention.drivers import Drivers
from tqconf.plugin.markers import by_preset, needs, requirement, with_presets
from tqconf.spec.attention import Layer
from tqconf.spec.models import attention_heads
from tqconf.spec.needs import Need

FP16, BF16 = torch.float16, torch.bfloat16
gpu = needs(Need.GPU)


@requirement("KER-7")
@by_preset(
    ("preset", "head_size", "kv_heads", "group", "page_size", "dtype", "splits"),
    [
        ("k8v4", 64, 3, 1, 16, FP16, 3),
        ("k8v4", 128, 1, 6, 32, BF16, 1),
        ("k8v4", 256, 2, 4, 64, FP16, 2),
        ("4bit_nc", 64, 1, 8, 64, BF16, 2),
        ("4bit_nc", 128, 2, 4, 16, FP16, 5),
        ("4bit_nc", 256, 2, 6, 32, FP16, 1),
        ("k3v4_nc", 64, 2, 6, 16, FP16, 2),
        ("k3v4_nc", 128, 1, 8, 32, FP16, 3),
        ("k3v4_nc", 256, 3, 1, 128, BF16, 2),
        ("3bit_nc", 64, 1, 4, 32, FP16, 1),
        ("3bit_nc", 128, 3, 1, 64, BF16, 2),
        ("3bit_nc", 256, 1, 8, 16, FP16, 3),
    ],
)
def test_ragged_batch(
    drivers: Drivers,
    preset: str,
    head_size: int,
    kv_heads: int,
    group: int,
    page_size: int,
    dtype: torch.dtype,
    splits: int,
) -> None:
    driver = drivers.kernels(Layer(preset, head_size, kv_heads * group, kv_heads, page_size, dtype, splits))

    driver.assert_decodes(driver.contexts([page_size + 3, 2, page_size - 1]))


@requirement("KER-7")
@by_preset(("preset", "splits"), [("k8v4", 1), ("4bit_nc", 4), ("3bit_nc", 32)])
def test_lengths_around_page_tile_and_split_edges(drivers: Drivers, preset: str, splits: int) -> None:
    driver = drivers.kernels(Layer(preset, query_heads=2, kv_heads=1, splits=splits))
    edges = [4, 16, 32, 64, 128] if splits < 32 else [32, 64]

    driver.assert_decodes(driver.contexts([1, *(edge + step for edge in edges for step in (-1, 0, 1))]))


@requirement("KER-7")
@by_preset("preset", ["k8v4", "4bit_nc"])
def test_last_request_fills_its_block_table(drivers: Drivers, preset: str) -> None:
    """Looking one token ahead, even with no weight, then reads past the table. Only the interpreter checks bounds."""
    driver = drivers.kernels(Layer(preset, query_heads=2, kv_heads=1))

    driver.assert_decodes(driver.contexts([5, 3 * driver.layer.page_size]))


@requirement("KER-7")
@with_presets("k8v4")
def test_flat_softmax_in_many_heads(drivers: Drivers, preset: str) -> None:
    """The tightest limit of all, since chance averages out: it sees weights or values kept in too few bits."""
    driver = drivers.kernels(Layer(preset, 64, query_heads=128, kv_heads=8, splits=1))
    queries = (driver.inputs.normal(1, 128, 64) / 4).to(driver.layer.dtype)

    driver.assert_decodes(driver.contexts([24]), queries)


@requirement("KER-7")
def test_peaked_softmax_in_many_heads(drivers: Drivers, preset: str) -> None:
    """As tight a limit, for the scores of rotated keys: it sees them kept in fewer bits than the queries have."""
    driver = drivers.kernels(Layer(preset, 64, query_heads=128, kv_heads=8, splits=1))
    queries = (driver.inputs.normal(1, 128, 64) * 4).to(driver.layer.dtype)

    driver.assert_decodes(driver.contexts([24]), queries)


@requirement("KER-7")
@by_preset(
    ("preset", "page_size", "length"),
    [
        ("k8v4", 2080, 2083),
        ("4bit_nc", 16, 1100),
        pytest.param("3bit_nc", 4128, 4131, marks=gpu),
        pytest.param("4bit_nc", 2080, 2 * 2080, marks=gpu),
    ],
)
def test_long_context(drivers: Drivers, preset: str, page_size: int, length: int) -> None:
    """One head, whose softmax is flat enough to weigh every token."""
    driver = drivers.kernels(Layer(preset, 64, query_heads=1, kv_heads=1, page_size=page_size, splits=7))

    driver.assert_decodes(driver.contexts([length]), driver.inputs.queries(1) / 8)


@requirement("KER-7")
@by_preset(("preset", "scale"), [("k8v4", 1.0), ("4bit_nc", 0.02)])
def test_softmax_scale_strided_inputs_and_wide_block_table(drivers: Drivers, preset: str, scale: float) -> None:
    driver = drivers.kernels(Layer(preset, scale=scale), Placement(table_dtype=torch.int64, strided=True))

    driver.assert_decodes(driver.contexts([35, 18, 7]))


@requirement("KER-7")
@gpu
@by_preset(
    ("model", "preset", "dtype"),
    [("qwen3.6-27b", "4bit_nc", FP16), ("qwen3.5-122b", "k8v4", BF16), ("nemotron-h", "3bit_nc", BF16)],
)
def test_real_model_shapes(drivers: Drivers, model: str, preset: str, dtype: torch.dtype) -> None:
    query_heads, kv_heads, head_size = attention_heads(model)
    driver = drivers.kernels(Layer(preset, head_size, query_heads, kv_heads, page_size=32, dtype=dtype, splits=32))

    driver.assert_decodes(driver.contexts([8193, 1, 2080, 700]))


@requirement("KER-7")
@gpu
def test_context_beyond_16_bit_positions(drivers: Drivers, preset: str) -> None:
    driver = drivers.kernels(Layer(preset, query_heads=2, kv_heads=1, splits=32))

    driver.assert_decodes(driver.contexts([70_000]))
