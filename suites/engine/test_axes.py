"""Every axis on every path. Each case takes two layers through all paths; docs/requirements.md lists the gaps."""

from dataclasses import replace
from itertools import product
from typing import Any

import pytest
import torch

from reference_kernels.formats import PRESETS
from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.plugin.markers import needs, requirement, with_presets
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.needs import Need

from .shared_checks import LONG_CHUNK, assert_layers_stay_apart, assert_serves_longest_context

FP16, BF16 = torch.float16, torch.bfloat16
RANKS: dict[str, dict[str, Any]] = {
    "whole": {},
    "split": {"tensor_parallel": 2},
    "shared": {"tensor_parallel": 4, "model_kv_heads": 2},  # two ranks have copies of one KV head
}
# Replayed decode steps, or eager ones with the runner that locks its workspace.
RUNNERS: dict[str, dict[str, Any]] = {"graphs": {}, "locked": {"speculation": "ngram", "graphs": "PIECEWISE"}}

# Only 8-bit keys depend on the architecture, so those come in both dtypes.
ON_ANY_DEVICE = [
    ("k8v4", FP16, "split", "graphs"),
    ("k8v4", BF16, "shared", "locked"),
    ("4bit_nc", BF16, "split", "locked"),
    ("4bit_nc", FP16, "shared", "graphs"),
    ("k3v4_nc", BF16, "whole", "graphs"),
    ("3bit_nc", FP16, "whole", "locked"),
]
ON_A_GPU = [row for row in product(PRESETS, (FP16, BF16), RANKS, RUNNERS) if row not in ON_ANY_DEVICE]


@requirement("ENG-19")
@pytest.mark.parametrize(
    ("preset", "dtype", "rank", "runner"),
    [*ON_ANY_DEVICE, *(pytest.param(*row, marks=needs(Need.GPU)) for row in ON_A_GPU)],
)
def test_two_layers_on_each_path(drivers: Drivers, preset: str, dtype: torch.dtype, rank: str, runner: str) -> None:
    """The layers share one plan and one workspace, and have other contents. The context ends at its limit."""
    layer = Layer(preset, query_heads=2, kv_heads=1, dtype=dtype)
    config = EngineConfig(layer, max_requests=2, max_context=176, layers=2)
    engine = drivers.engine(replace(config, **RANKS[rank], **RUNNERS[runner]))
    engine.capture()
    engine.lock_workspace()
    engine.prefill(lengths=[0, 44])

    first_chunk, verify_beside_decode, long_chunk, decode = [5, 0], [3, 1], [0, 130], [1, 1]
    for new_tokens in (first_chunk, verify_beside_decode, long_chunk, decode):
        assert_matches_oracle(engine.step(new_tokens))


@requirement("ENG-19")
@pytest.mark.parametrize(("preset", "runner"), [("4bit_nc", "graphs"), ("k8v4", "locked")])
def test_layers_of_two_cache_groups_in_one_step(drivers: Drivers, preset: str, runner: str) -> None:
    config = EngineConfig(Layer(preset, 64, query_heads=1, kv_heads=1), **RUNNERS[runner])

    assert_layers_stay_apart(drivers, config, LONG_CHUNK)


@requirement("ENG-19")
@pytest.mark.parametrize("rank", ["split", "shared"])
def test_largest_batch_of_a_rank_after_the_lock(drivers: Drivers, rank: str) -> None:
    """The context is so short that only what the build reserves for this rank's query heads can hold the batch."""
    config = EngineConfig(Layer(query_heads=4, kv_heads=1), max_requests=4, max_context=16)
    engine = drivers.engine(replace(config, **RANKS[rank], **RUNNERS["locked"]))
    engine.lock_workspace()
    engine.prefill(lengths=[3] * 4)

    assert_matches_oracle(engine.step(new_tokens=[1] * 4))


@requirement("ENG-19")
@pytest.mark.parametrize(("rank", "kv_heads"), [("split", 2), ("shared", 1)])
@with_presets("k8v4")
def test_longest_context_of_a_rank_after_the_lock(drivers: Drivers, preset: str, rank: str, kv_heads: int) -> None:
    """Decode needs so little that only what the build reserves for this rank's KV heads can hold the context."""
    layer = Layer(preset, 64, query_heads=kv_heads, kv_heads=kv_heads, splits=1)
    config = EngineConfig(layer, max_requests=1, max_context=384)
    engine = drivers.engine(replace(config, **RANKS[rank], **RUNNERS["locked"]))
    engine.lock_workspace()

    assert_serves_longest_context(engine)
