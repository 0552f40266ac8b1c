"""Decode speed: against an unquantized control in the same run, against a floor for the card, and over time.

A busy moment on the machine can slow one series of runs, so an alarm has to show again in a second.
"""

from collections.abc import Callable
from functools import cache
from statistics import median

import pytest

from tqconf.core.blame import blame_by_control
from tqconf.core.errors import Inconclusive, Violation
from tqconf.core.measurements import assert_at_least, note, note_series, note_speed
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.steadiness import unsteadiness
from tqconf.e2e.timing import RUNS, Timing, Workload
from tqconf.plugin.markers import needs, requirement
from tqconf.plugin.state import Run
from tqconf.spec.floors import SLOWER, UNKNOWN_GPU
from tqconf.spec.needs import Need

pytestmark = [pytest.mark.throughput, needs(Need.HTTP_SERVER, Need.TIMING)]
HEAVY = [("deep", 1), ("shallow", 2), ("shallow", 4)]


@cache
def timed(served: ServerUnderTest, workload: Workload, seed: int) -> Timing:
    timing = Timing(served, workload, seed)
    timing.add_series()
    return timing


def confirmed(timing: Timing, check: Callable[[], None]) -> None:
    try:
        check()
    except Violation:
        timing.add_series()
        check()


@requirement("E2E-4")
@pytest.mark.parametrize(
    ("depth", "concurrency"),
    [("shallow", 1), *(pytest.param(*row, marks=needs(Need.MAY_CRASH)) for row in HEAVY)],
)
def test_decode_speed(served: ServerUnderTest, run: Run, case_id: str, seed: int, depth: str, concurrency: int) -> None:
    workload = Workload(depth, concurrency)
    timing = timed(served, workload, seed)
    recipe = served.spec.floor_name
    floors = run.floors
    card = run.target.gpu.name if run.target.gpu else UNKNOWN_GPU
    earlier_speeds = run.baseline.speeds.get(case_id, {}) if run.baseline else {}
    if run.baseline and (run.baseline.gpu or UNKNOWN_GPU).lower() != card.lower():
        earlier_speeds = {}
    if median(timing.tested.rates) < SLOWER * earlier_speeds.get("tokens/s", 0):
        timing.add_series()
    floor = floors.speed(card, recipe, str(workload))
    for name, value in {"card": card, "recipe": recipe, "workload": workload}.items():
        note(name, value)
    note("prompt tokens", workload.sizes(served.context_length())[0])
    judges = {
        "compared with the control": timing.control.rates,
        f"its floor is {floor.tokens_per_second if floor else 0:g}": floor,
        "compared with the baseline": earlier_speeds,
    }
    note("judged", ", and ".join(name for name in judges if judges[name]) or "not judged")

    def check() -> None:
        speed = median(timing.tested.rates[-RUNS:])
        note_speed("tokens/s", speed)
        note_series("tested", timing.tested.rates)
        note("first token", f"{1000 * median(timing.tested.first_seconds):.0f} ms")
        if timing.control.rates:
            note_series("control", timing.control.rates)
            share = speed / median(timing.control.rates[-RUNS:])
            assert_at_least("decode speed over the control's", share, floors.ratio("over_control"), "too-slow")
        if floor:
            assert_at_least("tokens/s", speed, floor.tokens_per_second, "too-slow", floor.source)

    confirmed(timing, check)
    if not any(judges.values()):
        raise Inconclusive(
            f"the speed was measured, but there is no control, and no floor for this GPU ({card}). "
            'Give --tq-control, or floors from `tqconf calibrate`, or leave speed out with -m "not throughput"'
        )


@requirement("E2E-12")
def test_speed_is_steady(served: ServerUnderTest, seed: int) -> None:
    timing = timed(served, Workload("shallow", 1), seed)

    def check() -> None:
        note("tokens/s in each run", " ".join(f"{rate:.0f}" for rate in timing.tested.rates))
        if found := unsteadiness(timing.tested.rates):
            steady = not unsteadiness(timing.control.rates) if len(timing.control.rates) > RUNS else None
            raise blame_by_control(Violation(*found), control_passes=steady, if_shared=Inconclusive)

    confirmed(timing, check)
