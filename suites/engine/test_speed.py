"""The speed of the two paths that only a backend has, at Qwen3.6-27B's heads and in a long context."""

import pytest
import torch

from reference_kernels.formats import PRESETS
from tqconf.attention.checks.speed import TimedPath, assert_paths_fast_enough
from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.plugin.markers import needs, requirement, sets_floors
from tqconf.plugin.state import Run
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.needs import Need

CONTEXT, CHUNK, VERIFIED = 32_768, 8192, 4


@requirement("ENG-24")
@needs(Need.GPU)
@pytest.mark.throughput
@sets_floors
@pytest.mark.parametrize("preset", PRESETS)
def test_prefill_and_verify_speed(drivers: Drivers, run: Run, case_id: str, preset: str) -> None:
    """Both run without a graph, and count only if they are right."""
    assert run.target.gpu
    layer = Layer(preset, 256, query_heads=24, kv_heads=4, dtype=torch.bfloat16, splits=32)
    engine = drivers.engine(EngineConfig(layer, "hybrid", "mtp", max_requests=1, max_context=CONTEXT, max_chunk=CHUNK))
    cached = CONTEXT - CHUNK - VERIFIED
    engine.prefill(lengths=[cached])

    chunk, time_chunk = engine.timed_step(new_tokens=[CHUNK])
    assert_matches_oracle(chunk)
    verify, time_verify = engine.timed_step(new_tokens=[VERIFIED])
    assert_matches_oracle(verify)

    scores = layer.query_heads * CHUNK * (cached + CHUNK / 2)
    paths = [
        TimedPath("prefill", time_chunk, CHUNK, "matmul", work=4 * layer.head_size * scores),
        TimedPath("verify", time_verify, VERIFIED, "copy", work=verify.rows[0].context.nbytes),
    ]
    assert_paths_fast_enough(paths, preset, run.floors, run.target.gpu, run.baseline_speeds(case_id))
