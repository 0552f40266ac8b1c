"""Cache bandwidth as a share of the same card's copy rate, so that one floor serves every card."""

from functools import partial

import pytest
import torch

from reference_kernels.formats import PRESETS
from tqconf.attention.checks.speed import TimedPath, assert_paths_fast_enough
from tqconf.attention.device import best_seconds
from tqconf.attention.drivers import Drivers
from tqconf.plugin.markers import by_preset, needs, requirement, sets_floors
from tqconf.plugin.state import Run
from tqconf.spec.attention import Layer
from tqconf.spec.needs import Need

REQUESTS, LENGTH = 8, 4096


@requirement("KER-16")
@needs(Need.VLLM_SLOTS, Need.GPU)
@pytest.mark.throughput
@sets_floors
@by_preset("preset", PRESETS)
def test_bandwidth(drivers: Drivers, run: Run, case_id: str, preset: str) -> None:
    """At Qwen3.6-27B's shape. Results are checked before they are timed."""
    assert run.target.gpu
    driver = drivers.kernels(Layer(preset, 256, query_heads=24, kv_heads=4, dtype=torch.bfloat16, splits=32))
    keys, values, queries = (
        driver.inputs.vectors(LENGTH),
        driver.inputs.vectors(LENGTH),
        driver.inputs.queries(REQUESTS),
    )
    stored = driver.assert_stores(keys, values)
    driver.assert_decodes([stored], queries[:1])

    keys, values = keys.repeat(REQUESTS, 1, 1), values.repeat(REQUESTS, 1, 1)
    cache = stored.repeat(REQUESTS, 1, 1).unflatten(0, (-1, driver.layer.page_size))
    slots = torch.arange(len(keys), device=drivers.device)
    table = torch.arange(len(cache), dtype=torch.int32, device=drivers.device).view(REQUESTS, -1)
    lengths, out = table.new_full((REQUESTS,), LENGTH), torch.empty_like(queries)
    time_store = partial(best_seconds, lambda: driver.kernels.store(keys, values, cache, slots))
    time_decode = partial(best_seconds, driver.planned_decode(queries, cache, table, lengths, out))

    paths = [
        TimedPath("store", time_store, len(keys), "copy", work=keys.nbytes + values.nbytes + cache.nbytes),
        TimedPath("decode", time_decode, REQUESTS, "copy", work=cache.nbytes),
    ]
    assert_paths_fast_enough(paths, preset, run.floors, run.target.gpu, run.baseline_speeds(case_id))
