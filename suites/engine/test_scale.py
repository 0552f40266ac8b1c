"""The sizes that people serve at: a context of 262,144 tokens, chunks of 32,768 and 256 requests.

On a GPU, Qwen3.6-27B's heads do all of that work, and the oracle judges a sample of it. Without one, a single small
head does a little work at the limits that can be reached cheaply, and the longest context is rehearsed.
"""

from dataclasses import replace
from typing import Any

import pytest
import torch

from tqconf.attention.checks.steps import assert_matches_oracle, assert_replay_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.attention.engine_driver import EngineDriver
from tqconf.plugin.markers import large, needs, requirement, with_presets
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.models import attention_heads
from tqconf.spec.needs import Need

from .shared_checks import assert_workspace_holds_longest_context

pytestmark = large

CONTEXT, CHUNK, REQUESTS = 262_144, 32_768, 256
HYBRID_BLOCK = 2080  # tokens, for Qwen3.6-27B with k8v4
FORMATS = [("4bit_nc", torch.bfloat16), ("k8v4", torch.float16)]
gpu = needs(Need.GPU)


def full_size(drivers: Drivers, layer: Layer, speculation: Any = None, cache_tokens: int = CONTEXT) -> EngineDriver:
    limits = EngineConfig(layer, "hybrid", speculation, max_requests=REQUESTS, max_context=CONTEXT, max_chunk=CHUNK)
    return drivers.engine(replace(limits, cache_tokens=cache_tokens))


def real_layer(preset: str, dtype: torch.dtype) -> Layer:
    heads = attention_heads("qwen3.6-27b")
    return Layer(preset, heads.head_dim, heads.query, heads.kv, page_size=32, dtype=dtype, splits=32)


@requirement("ENG-18")
@gpu
@pytest.mark.parametrize(("preset", "dtype"), FORMATS)
def test_steps_that_fill_the_longest_context(drivers: Drivers, preset: str, dtype: torch.dtype) -> None:
    """A whole chunk, a short one, a verify step without a graph, and a decode step that writes the very last slot."""
    steps = [CHUNK, 128, 4]
    engine = full_size(drivers, real_layer(preset, dtype))
    engine.capture(requests=[1])
    engine.lock_workspace()
    engine.prefill(lengths=[CONTEXT - sum(steps) - 1])

    for new in steps:
        assert_matches_oracle(engine.step(new_tokens=[new]))
    assert_replay_matches_oracle(engine, [1])


@requirement("ENG-18")
@gpu
@pytest.mark.parametrize(("preset", "dtype"), FORMATS)
def test_largest_first_chunk(drivers: Drivers, preset: str, dtype: torch.dtype) -> None:
    engine = full_size(drivers, real_layer(preset, dtype), cache_tokens=CHUNK)
    engine.prefill(lengths=[0])

    assert_matches_oracle(engine.step(new_tokens=[CHUNK]))


@requirement("ENG-18")
@gpu
@pytest.mark.parametrize(("preset", "dtype"), FORMATS)
def test_most_requests_on_each_path(drivers: Drivers, preset: str, dtype: torch.dtype) -> None:
    """First chunks, eager verify steps, decodes beside continuations, and decodes padded to the largest graph."""
    engine = full_size(drivers, real_layer(preset, dtype), cache_tokens=3 * CHUNK)
    engine.capture(requests=[REQUESTS])
    engine.lock_workspace()
    engine.prefill(lengths=[0] * REQUESTS)

    for pattern in ([120, 136, 131, 125], [4], [1, 130]):
        assert_matches_oracle(engine.step(new_tokens=pattern * (REQUESTS // len(pattern))))
    assert_replay_matches_oracle(engine, [0] + [1] * (REQUESTS - 1))


@requirement("ENG-18")
@gpu
def test_verify_steps_at_both_limits(drivers: Drivers, preset: str) -> None:
    """In the build's own graph mode: the most requests, of which the last has the longest context."""
    engine = full_size(drivers, real_layer(preset, torch.bfloat16), "mtp", cache_tokens=CONTEXT + CHUNK)
    engine.capture(requests=[REQUESTS])
    engine.lock_workspace()
    engine.prefill(lengths=[*range(1, REQUESTS), CONTEXT - 4])

    assert_replay_matches_oracle(engine, [4] * REQUESTS)


@requirement("ENG-18")
@with_presets("k8v4")
def test_most_requests_with_one_head(drivers: Drivers, preset: str) -> None:
    layer = Layer(preset, 64, query_heads=1, kv_heads=1, splits=1)
    engine = drivers.engine(EngineConfig(layer, max_requests=REQUESTS, cache_tokens=16))
    engine.prefill(lengths=[1, 2] * (REQUESTS // 2))

    assert_matches_oracle(engine.step(new_tokens=[1] * REQUESTS))


@requirement("ENG-18")
@with_presets("k8v4")
def test_chunk_across_a_hybrids_block_with_one_head(drivers: Drivers, preset: str) -> None:
    layer = Layer(preset, 64, query_heads=1, kv_heads=1, page_size=HYBRID_BLOCK)
    engine = drivers.engine(
        EngineConfig(layer, "hybrid", max_context=CONTEXT, max_chunk=4096, cache_tokens=2 * HYBRID_BLOCK)
    )
    engine.prefill(lengths=[HYBRID_BLOCK - 1])

    assert_matches_oracle(engine.step(new_tokens=[129]))


@requirement("ENG-7")
@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_workspace_for_the_longest_context_of_a_rank(drivers: Drivers, preset: str, ranks: int) -> None:
    """The model has four KV heads, so eight ranks have copies. One request leaves no decode scratch to spare."""
    whole = real_layer(preset, torch.bfloat16)
    layer = replace(whole, query_heads=whole.query_heads // ranks, kv_heads=max(whole.kv_heads // ranks, 1))
    config = EngineConfig(layer, "hybrid", max_requests=1, max_context=CONTEXT, max_chunk=2048)
    config = replace(config, tensor_parallel=ranks, model_kv_heads=whole.kv_heads)

    assert_workspace_holds_longest_context(drivers, config, captured_requests=1)
