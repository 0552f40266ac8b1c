"""Every way through the backend, without graphs. A request is written (cached, new)."""

import pytest
import torch

from reference_kernels.formats import PRESETS
from tqconf.attention.cache import Placement
from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.attention.engine_driver import EngineDriver
from tqconf.machine.gpus import GIB
from tqconf.outcomes.measurements import note
from tqconf.plugin.markers import large, needs, requirement, with_presets
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.needs import Need

from .shared_checks import LONG_CHUNK, assert_ignores_host_lengths, assert_keeps_precision, assert_serves_request

FP16, BF16 = torch.float16, torch.bfloat16
gpu = needs(Need.GPU)


@requirement("ENG-1")
@pytest.mark.parametrize("preset", PRESETS)
def test_hybrid_model_is_accepted(drivers: Drivers, preset: str) -> None:
    engine = drivers.engine(EngineConfig(Layer(preset), model="hybrid", speculation="mtp"))

    assert_serves_request(engine, steps=[3])


@requirement("ENG-2")
@pytest.mark.parametrize(
    ("preset", "dtype", "head_size", "cached", "new"),
    [
        ("4bit_nc", FP16, 128, 0, 70),
        ("k8v4", BF16, 128, 19, 1),
        ("3bit_nc", FP16, 128, 15, 3),
        ("k8v4", FP16, 128, 1, 5),
        ("k8v4", BF16, 128, 35, 129),
        ("4bit_nc", FP16, 256, 17, 130),
        ("3bit_nc", FP16, 128, 32, 131),
        pytest.param("k3v4_nc", BF16, 256, 300, 128, marks=gpu),
        pytest.param("k3v4_nc", BF16, 256, 300, 200, marks=gpu),
    ],
)
def test_one_request(drivers: Drivers, preset: str, dtype: torch.dtype, head_size: int, cached: int, new: int) -> None:
    """vLLM takes another path above 128 new tokens. The scale is not the default, which a path may fall back on."""
    engine = drivers.engine(EngineConfig(Layer(preset, head_size, dtype=dtype, scale=0.05)))

    assert_serves_request(engine, steps=[new], cached=cached)


@requirement("ENG-2")
def test_request_from_first_chunk_to_decode(drivers: Drivers) -> None:
    """All of its context is the subject's own work, and buffers kept from one step meet the next step's lengths."""
    engine = drivers.engine(EngineConfig(Layer(query_heads=1, kv_heads=1, page_size=32)))

    assert_serves_request(engine, steps=[5, 2, 140, 129, 2, 1])


@requirement("ENG-2")
@with_presets("k8v4")
def test_each_step_twice_in_a_row(drivers: Drivers, preset: str) -> None:
    """A long prompt's chunks are all of one size, and what a backend keeps for that size must follow the context."""
    engine = drivers.engine(EngineConfig(Layer(preset, 64, query_heads=1, kv_heads=1)))

    assert_serves_request(engine, steps=[129, 129, 2, 2, 1, 1], cached=3)


@requirement("ENG-2")
@with_presets("k8v4")
def test_each_context_one_token_longer_than_any_before(drivers: Drivers, preset: str) -> None:
    """A buffer that grows with the longest context is then too short by exactly one."""
    engine = drivers.engine(EngineConfig(Layer(preset, 64, query_heads=1, kv_heads=1)))
    engine.prefill(lengths=[13])

    for _ in range(4):
        assert_matches_oracle(engine.step(new_tokens=[2]))
        engine.reject(0, 1)


@requirement("ENG-2")
def test_verify_steps_with_every_number_of_rejections(drivers: Drivers) -> None:
    engine = drivers.engine(EngineConfig(Layer(query_heads=1, kv_heads=1), speculation="ngram"))
    engine.prefill(lengths=[9])

    for rejected in (3, 3, 2, 1, 0, 0):
        assert_matches_oracle(engine.step(new_tokens=[4]))
        engine.reject(0, rejected)


def assert_serves_each_path(engine: EngineDriver) -> None:
    """A first chunk, a long and a short continuation and a decode can each have a kernel of their own."""
    assert_serves_request(engine, steps=[20, 129, 2, 1])


@requirement("ENG-2")
@large
def test_cache_beyond_4_gib_on_each_path(drivers: Drivers) -> None:
    assert_serves_each_path(
        drivers.engine(EngineConfig(Layer(query_heads=1, kv_heads=1)), Placement(offset_bytes=4 * GIB))
    )


@requirement("ENG-25")
@pytest.mark.parametrize(("preset", "dtype"), [("k8v4", FP16), ("4bit_nc", BF16)])
def test_common_offset_on_each_path(drivers: Drivers, preset: str, dtype: torch.dtype) -> None:
    layer = Layer(preset, query_heads=2, kv_heads=1, dtype=dtype, splits=3)

    assert_keeps_precision(drivers, EngineConfig(layer), LONG_CHUNK)


@requirement("ENG-25")
@pytest.mark.parametrize(
    ("preset", "cached"),
    [("k8v4", 600), pytest.param("k8v4", 70_000, marks=gpu), pytest.param("4bit_nc", 70_000, marks=gpu)],
)
def test_common_offset_in_a_chunk_on_a_long_context(drivers: Drivers, preset: str, cached: int) -> None:
    """A backend may take such a context in segments, and merge those by their log-sum-exps."""
    layer = Layer(preset, 64, query_heads=1, kv_heads=1)
    config = EngineConfig(layer, max_requests=1, max_context=cached + LONG_CHUNK, max_chunk=256)

    assert_serves_request(drivers.engine(config, offset=True), steps=[LONG_CHUNK], cached=cached)


@requirement("ENG-6")
@pytest.mark.parametrize(
    ("cached", "new"),
    [
        ((24, 0), (4, 32)),  # the longest request has no context
        ((0, 0, 0), (9, 20, 3)),
        ((0, 24, 0, 9), (20, 4, 6, 2)),
        ((5, 0, 30, 0, 12, 7), (1, 6, 1, 11, 3, 2)),
        ((40, 3, 0, 0), (1, 1, 7, 18)),  # a decode is the longest
        ((2, 3, 18, 0), (1, 1, 2, 8)),
        ((20, 6, 33), (129, 1, 131)),
        ((9, 30, 0, 17), (130, 3, 100, 7)),  # short chunks of unlike sizes follow a long one
    ],
)
def test_batch(drivers: Drivers, cached: tuple[int, ...], new: tuple[int, ...]) -> None:
    engine = drivers.engine(EngineConfig(Layer(query_heads=2, kv_heads=1), max_requests=6))
    engine.prefill(lengths=cached)

    assert_matches_oracle(engine.step(new_tokens=new))


@requirement("ENG-5")
@pytest.mark.parametrize("new", [(4, 4), (1, 1), (4, 1)])
def test_overestimated_host_lengths_change_nothing(drivers: Drivers, new: tuple[int, ...]) -> None:
    engine = drivers.engine(EngineConfig(Layer(query_heads=1, kv_heads=1), speculation="ngram"))
    engine.prefill(lengths=[24, 11])

    assert_matches_oracle(engine.step(new_tokens=new, host_slack=2))


@requirement("ENG-5")
def test_overestimated_host_lengths_beside_a_prompt(drivers: Drivers) -> None:
    engine = drivers.engine(EngineConfig(Layer(query_heads=1, kv_heads=1), speculation="ngram"))

    assert_ignores_host_lengths(engine, prompts=[12], host_slack=2)


@requirement("ENG-12")
@pytest.mark.parametrize("head_size", [pytest.param(96, marks=pytest.mark.slow), 512])
@with_presets("k8v4")
def test_unusual_head_size_on_each_path(drivers: Drivers, preset: str, head_size: int) -> None:
    """Keys are 8-bit floats, the one format that is defined for every head size."""
    note("head size", head_size)
    assert_serves_each_path(drivers.engine(EngineConfig(Layer(preset, head_size, query_heads=2, kv_heads=2))))


@requirement("ENG-12")
def test_pages_with_gaps_on_each_path(drivers: Drivers) -> None:
    assert_serves_each_path(drivers.engine(EngineConfig(Layer(query_heads=1, kv_heads=1)), Placement(gap_bytes=512)))
