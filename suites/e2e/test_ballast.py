"""Speed where the GPU sets it, as it does for users: on the canary with Qwen3.6-27B's proportions."""

from functools import cache

import pytest
import torch

from tqconf.attention.device import copy_rate
from tqconf.canaries import ballast
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.measurements import note, note_series
from tqconf.plugin.markers import asks_control, needs, requirement, sets_floors
from tqconf.plugin.state import Run
from tqconf.spec.needs import Need
from tqconf.spec.target import Target
from tqconf.speed.ballast_workloads import DEPTHS, RUNS, TOKENS_PER_STEP, Continuation, DecodingAtDepth, WholePrompt
from tqconf.speed.timing import Timing, Workload, record_series
from tqconf.speed.verdict import Floor
from tqconf.subjects import load_subject

from .speed_checks import assert_fast_enough, share_of_the_control

pytestmark = [pytest.mark.slow, pytest.mark.throughput, sets_floors, needs(Need.HTTP_SERVER, Need.BALLAST)]
# In this order, since new prompts push the long context out of the cache.
FIRST_TOKENS: dict[str, Workload] = {"continuation": Continuation(), "prompt": WholePrompt()}


@cache
def measured_copy_rate(target: Target) -> float:
    load_subject(target)  # which shows this process its GPU
    rate = copy_rate(torch.device(target.device))
    torch.cuda.empty_cache()
    return rate


def note_ballast(served: ServerUnderTest) -> None:
    note("ballast", f"{ballast.weight_bytes(served.canary) / 2**30:.1f} GiB of weights")


def derived_floor(run: Run, attention_seconds: float) -> Floor:
    """Return the floor of a server that has the least share of its control's speed, and takes this long more a token.

    TurboQuant may be much slower than its control in a long context, as long as its kernels reach their own floors.
    """
    least_share = run.floors.ratio("over_control")

    def over_the_floor(timing: Timing) -> list[float]:
        pairs = zip(timing.tested.rates, timing.control.rates, strict=False)
        return [tested * (1 / (least_share * control) + attention_seconds) for tested, control in pairs]

    return Floor("speed over its derived floor", 1, over_the_floor, f"the suite's ratios are {run.floors.origin}")


@requirement("E2E-4")
@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("depth", DEPTHS)
@asks_control(lambda case: record_series(case, DecodingAtDepth(**case.parameters)))
def test_decode_speed_at_depth(
    served: ServerUnderTest, run: Run, case_id: str, seed: int, depth: str, concurrency: int
) -> None:
    preset = str(served.settings.cache)
    path, tokens_per_step = ("verify", TOKENS_PER_STEP) if served.settings.speculation else ("decode", 1)
    context_bytes = DEPTHS[depth] * ballast.cache_bytes_per_token(served.canary, preset)
    rate = measured_copy_rate(run.target)
    attention_seconds = context_bytes / (rate * run.floors.ratio(f"{path}_over_copy", preset)) / tokens_per_step
    step_bytes = ballast.weight_bytes(served.canary) + concurrency * context_bytes
    note_ballast(served)
    note_series("what the bandwidth allows", [concurrency * tokens_per_step * rate / step_bytes] * RUNS)

    workload = DecodingAtDepth(depth, concurrency)
    assert_fast_enough(served, run, case_id, seed, workload, derived_floor(run, attention_seconds))


@requirement("E2E-4")
@pytest.mark.parametrize("kind", FIRST_TOKENS)
@asks_control(lambda case: record_series(case, FIRST_TOKENS[case.parameters["kind"]]))
def test_time_to_the_first_token(served: ServerUnderTest, run: Run, case_id: str, seed: int, kind: str) -> None:
    note_ballast(served)

    assert_fast_enough(served, run, case_id, seed, FIRST_TOKENS[kind], share_of_the_control(run))
