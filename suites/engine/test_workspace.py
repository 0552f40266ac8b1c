"""Scratch memory once serving has begun. The engine is locked only where the build's own runner locks it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch

from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.attention.engine_driver import EngineDriver
from tqconf.machine.gpus import GIB
from tqconf.outcomes.errors import NotApplicable
from tqconf.outcomes.measurements import assert_at_most, note
from tqconf.plugin.markers import needs, requirement, with_presets
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.models import attention_heads
from tqconf.spec.needs import Need

from .memory_checks import unplanned_memory
from .shared_checks import LONG_CHUNK, assert_serves_largest_batch, assert_serves_longest_context, memory_of_long_chunks

LAYER = Layer(query_heads=2, kv_heads=1)
SPARE_BYTES = 0.03 * 24 * GIB  # most recipes take 97% of the GPU, and an RTX 3090 has 24 GiB
gpu = needs(Need.GPU)


@contextmanager
def after_the_lock(drivers: Drivers, config: EngineConfig) -> Iterator[EngineDriver]:
    """Capture graphs for one request only, since a server's largest graph is often smaller than its largest batch.

    Where the build does not lock, the steps are still checked, but they show nothing about a lock.
    """
    engine = drivers.engine(config)
    engine.capture(requests=[1])
    locked = engine.lock_workspace()
    yield engine
    if not locked:
        raise NotApplicable("the build's runner does not lock the workspace in this graph mode")


@requirement("ENG-7")
def test_first_decode_after_the_lock(drivers: Drivers) -> None:
    """In the build's own graph mode. One that captures no verify step has run no decode before the lock."""
    with after_the_lock(drivers, EngineConfig(Layer(query_heads=8, kv_heads=2), "hybrid", "mtp")) as engine:
        engine.prefill(lengths=[5, 9])

        assert_matches_oracle(engine.step(new_tokens=[1, 4]))


@requirement("ENG-7")
@pytest.mark.parametrize(
    ("graphs", "speculation", "chunked_prefill"),
    [
        ("PIECEWISE", "ngram", True),
        ("PIECEWISE", "ngram", False),
        ("FULL_AND_PIECEWISE", None, False),
        *(pytest.param(mode, None, True, marks=gpu) for mode in ("NONE", "FULL", "FULL_DECODE_ONLY")),
        pytest.param("FULL_AND_PIECEWISE", "ngram", True, marks=gpu),
    ],
)
def test_largest_batch_after_the_lock(drivers: Drivers, graphs: str, speculation: Any, chunked_prefill: bool) -> None:
    config = EngineConfig(LAYER, "dense", speculation, 1, graphs, chunked_prefill, max_requests=8)
    with after_the_lock(drivers, config) as engine:
        assert_serves_largest_batch(engine)
        assert_matches_oracle(engine.step(new_tokens=[config.decode_len] * 8))


@requirement("ENG-7")
@pytest.mark.parametrize(
    ("graphs", "model", "chunked_prefill"),
    [
        ("FULL_AND_PIECEWISE", "hybrid", True),
        ("PIECEWISE", "dense", False),
        pytest.param("PIECEWISE", "dense", True, marks=gpu),
        *(
            pytest.param(mode, "dense", chunked, marks=gpu)
            for mode in ("NONE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
            for chunked in (True, False)
        ),
    ],
)
def test_longest_context_after_the_lock(drivers: Drivers, graphs: str, model: Any, chunked_prefill: bool) -> None:
    """Without chunked prefill, a dense model's prefix-cache hit still gives a long chunk on a cached context.

    Speculation is on because it makes some releases pick the runner that locks.
    """
    config = EngineConfig(LAYER, model, "ngram", graphs=graphs, chunked_prefill=chunked_prefill)
    with after_the_lock(drivers, config) as engine:
        assert_serves_longest_context(engine)


@requirement("ENG-7")
@pytest.mark.parametrize("budget", [LONG_CHUNK - 1, LONG_CHUNK])
@with_presets("k8v4")
def test_chunk_of_the_whole_budget_after_the_lock(drivers: Drivers, preset: str, budget: int) -> None:
    """A build that reserves nothing for long chunks under a small budget has to draw both lines at the same place."""
    layer = Layer(preset, 64, query_heads=1, kv_heads=1, splits=1)
    config = EngineConfig(layer, speculation="ngram", graphs="PIECEWISE", max_requests=1, max_chunk=budget)
    with after_the_lock(drivers, config) as engine:
        engine.prefill(lengths=[20])

        assert_matches_oracle(engine.step(new_tokens=[budget]))


@requirement("ENG-9")
def test_workspace_stays_where_graphs_captured_it(drivers: Drivers) -> None:
    """Between the first capture and the lock, or with no lock, growth would leave a graph pointing at freed memory."""
    engine = drivers.engine(EngineConfig(LAYER, max_context=320))
    engine.require_graphs()
    engine.capture()
    captured = engine.workspace()  # held, so that no new workspace can land on the same address
    engine.prefill(lengths=[160, 3, 3, 3])

    engine.step(new_tokens=[LONG_CHUNK, 1, 1, 1])

    moved = engine.workspace().data_ptr() != captured.data_ptr()
    assert_at_most("moves of the workspace", int(moved), 0, "workspace-moved")


@requirement("ENG-10")
def test_memory_that_grows_with_the_context(drivers: Drivers) -> None:
    """A server sizes its cache after profiling a step with no context, so what context adds comes out of the margin."""
    first, growth = memory_of_long_chunks(drivers.engine(EngineConfig(LAYER, max_context=1024)))

    note("bytes at the first long chunk", first)
    note("bytes for each cached token and KV head", round(growth / LAYER.kv_heads))
    # vLLM holds three 16-bit vectors for each cached token: a key before and after rotation, and a value. Where the
    # workspace grows on demand, its key and value make five. A float32 copy of both makes seven. Positions add 0.02.
    vectors = growth / (2 * LAYER.kv_heads * LAYER.head_size)
    assert_at_most("16-bit vectors held for each cached token", round(vectors, 1), 5, "memory-grows")


@requirement("ENG-20")
def test_longest_context_fits_the_memory_that_is_left(drivers: Drivers) -> None:
    """Memory is measured on one and on two small layers, and scaled to all of Qwen3.6-27B at its longest context."""
    context, chunk, attention_layers = 262_144, 4096, 16
    model = attention_heads("qwen3.6-27b")
    layer = Layer(head_size=model.head_dim, query_heads=model.query, kv_heads=model.kv, dtype=torch.bfloat16)

    whole = unplanned_memory(drivers, layer, attention_layers, context)

    # The three activations of the MLP, each 17,408 wide, were counted and are free while attention runs.
    left = SPARE_BYTES + 3 * 17_408 * 2 * chunk
    hint = f"a chunk at {context:,} tokens of Qwen3.6-27B runs out of memory"
    assert_at_most("GiB that the planner did not count", whole / GIB, left / GIB, "unplanned-memory", hint)


@requirement("ENG-22")
def test_memory_that_each_layer_keeps(drivers: Drivers) -> None:
    """What a second layer adds is measured for two small batches, and scaled to Qwen3.6-27B with 256 requests."""
    requests, attention_layers = 256, 16
    model = attention_heads("qwen3.6-27b")
    layer = Layer(head_size=model.head_dim, query_heads=1, kv_heads=1, splits=32)

    def kept_bytes(layers: int, batch: int) -> int:
        config = EngineConfig(layer, max_requests=batch, layers=layers)
        at_startup = drivers.startup_memory(config)
        engine = drivers.engine(config)
        engine.prefill(lengths=[1] * batch)
        return at_startup + engine.step_memory([1] * batch).kept

    kept_bytes(layers=1, batch=1)  # tables that a process makes once
    with_one, with_two = (kept_bytes(2, batch) - kept_bytes(1, batch) for batch in (1, 2))

    each_layer = with_one + (with_two - with_one) * (requests * model.query - 1)
    further_layers = (attention_layers - 1) * each_layer
    assert_at_most("GiB that the further layers keep", further_layers / GIB, SPARE_BYTES / GIB, "memory-per-layer")
