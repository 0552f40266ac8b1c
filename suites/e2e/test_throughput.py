"""Decode speed: against an unquantized control in the same run, against a floor for the card, and over time."""

from functools import cache
from statistics import median

import pytest

from tqconf.core.blame import blame_by_control
from tqconf.core.errors import Inconclusive, Violation
from tqconf.core.gpus import Gpu
from tqconf.core.measurements import assert_at_least, note, note_series, note_speed
from tqconf.e2e.intervals import Interval
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.speed_verdict import Floor, time_until_decided
from tqconf.e2e.steadiness import unsteadiness
from tqconf.e2e.timing import Timing, Workload
from tqconf.plugin.markers import needs, requirement
from tqconf.plugin.state import Run
from tqconf.spec.floors import SLOWER, UNKNOWN_GPU
from tqconf.spec.needs import Need

pytestmark = [pytest.mark.throughput, needs(Need.HTTP_SERVER, Need.TIMING)]
HEAVY = [("deep", 1), ("shallow", 2), ("shallow", 4)]


@cache
def timed(served: ServerUnderTest, workload: Workload, seed: int, gpu: Gpu | None) -> Timing:
    timing = Timing(served, workload, seed, gpu)
    timing.add_series()
    return timing


def beside_a_fair_control(timing: Timing, least_share: float) -> Timing:
    """Return a timing whose control has the setting that the server turned down by itself, if that could decide.

    A build that gives up full CUDA graphs in order to be right is slower, and that is a cost and no failure.
    """
    if not timing.control.rates or not (fallback := timing.served.own_fallback()):
        return timing
    share = Interval.of(timing.shares())
    note("fallback", f"the server chose {fallback.name}, and has {share.median:.2f} of a control's speed without that")
    if share.low >= least_share:
        return timing
    return timed(timing.served.with_control_changed(fallback), timing.workload, timing.seed, timing.gpu)


def earlier_speed(run: Run, case_id: str, card: str) -> float | None:
    """Return the baseline's speed for this case, if it was taken on the same kind of GPU."""
    if not run.baseline or (run.baseline.gpu or UNKNOWN_GPU).lower() != card.lower():
        return None
    return run.baseline.speeds.get(case_id, {}).get("tokens/s")


def note_timing(timing: Timing) -> None:
    note("prompt tokens", timing.workload.sizes(timing.served.context_length())[0])
    note("first token", f"{1000 * median(timing.tested.first_seconds):.0f} ms")
    note("speed", Interval.of(timing.speeds()))
    note_series("tested", timing.tested.rates)
    if timing.control.rates:
        note("speed over the control's", Interval.of(timing.shares()))
        note_series("control", timing.control.rates)


@requirement("E2E-4")
@pytest.mark.parametrize(
    ("depth", "concurrency"),
    [("shallow", 1), *(pytest.param(*row, marks=needs(Need.MAY_CRASH)) for row in HEAVY)],
)
def test_decode_speed(served: ServerUnderTest, run: Run, case_id: str, seed: int, depth: str, concurrency: int) -> None:
    workload = Workload(depth, concurrency)
    recipe = served.spec.floor_name
    card = run.target.gpu.name if run.target.gpu else UNKNOWN_GPU
    least_share = run.floors.ratio("over_control")
    for name, value in {"card": card, "recipe": recipe, "workload": workload}.items():
        note(name, value)
    timing = beside_a_fair_control(timed(served, workload, seed, run.target.gpu), least_share)

    floors: dict[str, Floor] = {}
    if timing.control.rates:
        floors["compared with the control"] = Floor("decode speed over the control's", least_share, Timing.shares)
    if own := run.floors.speed(card, recipe, str(workload)):
        least = own.tokens_per_second
        floors[f"its floor is {least:g}"] = Floor("tokens/s", least, Timing.speeds, own.source)
    failing = list(floors.values())  # whether it is slower than the baseline is for the report to say
    if earlier := earlier_speed(run, case_id, card):
        floors["compared with the baseline"] = Floor("tokens/s", SLOWER * earlier, Timing.speeds)
    note("judged", ", and ".join(floors) or "not judged")

    try:
        missed = time_until_decided(timing, list(floors.values()))
    finally:
        note_timing(timing)
    note_speed("tokens/s", median(timing.speeds()))
    for floor in failing:
        if floor in missed or not missed:
            assert_at_least(floor.figure, floor.interval(timing).median, floor.least, "too-slow", floor.source)
    if not floors:
        raise Inconclusive(
            f"the speed was measured, but there is no control, and no floor for this GPU ({card}). "
            'Give --tq-control, or floors from `tqconf calibrate`, or leave speed out with -m "not throughput"'
        )


@requirement("E2E-12")
def test_speed_is_steady(served: ServerUnderTest, run: Run, seed: int) -> None:
    timing = timed(served, Workload("shallow", 1), seed, run.target.gpu)
    if unsteadiness(timing.tested.rates):  # a busy moment on the machine can bend one series
        timing.add_series()

    note("tokens/s in each run", " ".join(f"{rate:.0f}" for rate in timing.tested.rates))
    if found := unsteadiness(timing.tested.rates):
        steady = not unsteadiness(timing.control.rates) if timing.control.rates else None
        raise blame_by_control(Violation(*found), control_passes=steady, if_shared=Inconclusive)
