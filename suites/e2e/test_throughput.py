"""Decode speed: against an unquantized control in the same run, against a floor for the card, and over time.

A busy moment on the machine can slow one series of runs, so an alarm has to show again in a second.
"""

from collections.abc import Callable
from functools import cache
from statistics import median

import pytest

from tqconf.catalog import requirement
from tqconf.checks.limits import assert_at_least, note, note_series, note_speed
from tqconf.checks.steadiness import SLOW, unsteadiness
from tqconf.floors import Floors
from tqconf.outcomes import HarnessError, Violation
from tqconf.serving.served import Served
from tqconf.serving.timing import RUNS, Timing, Workload

needs = pytest.mark.needs
pytestmark = [pytest.mark.throughput, needs("server"), needs("timing")]
consent = needs("consent")


@cache
def timed(served: Served, workload: Workload, seed: int) -> Timing:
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
    [("shallow", 1), *(pytest.param(*row, marks=consent) for row in [("deep", 1), ("shallow", 2), ("shallow", 4)])],
)
def test_decode_speed(
    served: Served, floors: Floors, card: str, earlier_speeds: dict[str, float], seed: int, depth: str, concurrency: int
) -> None:
    workload = Workload(depth, concurrency)
    timing, recipe = timed(served, workload, seed), served.label
    if median(timing.tested.rates) < SLOW * earlier_speeds.get("tokens/s", 0):
        timing.add_series()
    floor = floors.speed(card, recipe, str(workload))
    for name, value in {"card": card, "recipe": recipe, "workload": workload}.items():
        note(name, value)
    note("prompt tokens", workload.sizes(served.context)[0])
    by_floor = f"its floor is {floor.tokens_per_second:g}" if floor else f"no floor is known for this card ({card})"
    compared = (
        "compared with the control" if timing.control.rates else "no control" if floor else "not judged: no control"
    )
    note("judged", f"{compared}, and {by_floor}")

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


@requirement("E2E-12")
def test_speed_is_steady(served: Served, seed: int) -> None:
    timing = timed(served, Workload("shallow", 1), seed)

    def check() -> None:
        note("tokens/s in each run", " ".join(f"{rate:.0f}" for rate in timing.tested.rates))
        if found := unsteadiness(timing.tested.rates):
            if len(timing.control.rates) > RUNS and unsteadiness(timing.control.rates):
                raise HarnessError(f"{found[1]}; unquantized too, so look at the machine: it is not TurboQuant's fault")
            raise Violation(*found)

    confirmed(timing, check)
