"""Cache bandwidth as a share of the same card's copy rate, so that one floor serves every card."""

import pytest
import torch

from reference_kernels.formats import PRESETS
from tqconf.catalog import requirement
from tqconf.checks.limits import assert_at_least, note, note_speed
from tqconf.drivers.lab import Lab
from tqconf.drivers.timing import best_seconds, copy_rate
from tqconf.floors import Floors
from tqconf.subjects.api import Layer

REQUESTS, LENGTH = 8, 4096


@requirement("KER-16")
@pytest.mark.needs("vllm-slots")
@pytest.mark.gpu
@pytest.mark.throughput
@pytest.mark.parametrize("preset", PRESETS)
def test_bandwidth(lab: Lab, floors: Floors, preset: str) -> None:
    """At Qwen3.6-27B's shape. Results are checked before they are timed."""
    bench = lab.bench(Layer(preset, 256, query_heads=24, kv_heads=4, dtype=torch.bfloat16, splits=32))
    keys, values, queries = bench.inputs.vectors(LENGTH), bench.inputs.vectors(LENGTH), bench.inputs.queries(REQUESTS)
    stored = bench.store(keys, values)
    bench.assert_stored(stored, keys, values)
    bench.assert_decodes([stored], queries[:1])

    keys, values = keys.repeat(REQUESTS, 1, 1), values.repeat(REQUESTS, 1, 1)
    cache = stored.repeat(REQUESTS, 1, 1).unflatten(0, (-1, bench.layer.page_size))
    slots = torch.arange(len(keys), device=lab.device)
    table = torch.arange(len(cache), dtype=torch.int32, device=lab.device).view(REQUESTS, -1)
    lengths, out = table.new_full((REQUESTS,), LENGTH), torch.empty_like(queries)
    store_bytes = keys.nbytes + values.nbytes + cache.nbytes
    rates = {
        "store": store_bytes / best_seconds(lambda: bench.kernels.store(keys, values, cache, slots)),
        "decode": cache.nbytes / best_seconds(lambda: bench.kernels.decode(queries, cache, table, lengths, out)),
    }

    copy = copy_rate(lab.device)
    for name, rate in rates.items():
        note(name, f"{rate / 1e9:.0f} GB/s, {rate / copy:.2%} of the copy rate of {copy / 1e9:.0f} GB/s")
        note_speed(f"{name} GB/s", rate / 1e9)
    for name, rate in rates.items():
        assert_at_least(f"{name}'s share of the copy rate", rate / copy, floors.ratio(f"{name}_over_copy"), "too-slow")
