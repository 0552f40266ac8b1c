"""Hold a server's speed to a floor that is derived from its control, to this card's own, and to the baseline."""

from functools import cache
from statistics import median

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpus import Gpu
from tqconf.outcomes.errors import Inconclusive
from tqconf.outcomes.measurements import assert_at_least, note, note_series, note_speed
from tqconf.plugin.state import Run
from tqconf.spec.floors import SLOWER, TOKENS_PER_SECOND, SpeedFloor
from tqconf.speed.intervals import Interval
from tqconf.speed.timing import Timing, Workload
from tqconf.speed.verdict import Floor, time_until_decided


@cache
def timed(served: ServerUnderTest, workload: Workload, seed: int, gpu: Gpu | None) -> Timing:
    timing = Timing(served, workload, seed, gpu)
    timing.add_series()
    return timing


def share_of_the_control(run: Run) -> Floor:
    return Floor("speed over the control's", run.floors.ratio("over_control"), Timing.shares)


def _beside_a_fair_control(timing: Timing, floor: Floor) -> Timing:
    """Return a timing whose control has the setting that the server turned down by itself, if that could decide.

    A build that gives up full CUDA graphs in order to be right is slower, and that is a cost and no failure.
    """
    if not timing.control.rates or not (workaround := timing.served.own_workaround()):
        return timing
    share = median(timing.shares())
    cost = f"the server chose {workaround.name}, and has {share:.2f} of a control's speed without that"
    note("fallback", cost)
    if floor.interval(timing).low >= floor.least:
        return timing
    fair = timing.against_control_of(timing.served.with_control_changed(workaround))
    note("fallback", f"{cost}; a control with that setting {'decides' if fair.control.rates else 'does not boot'}")
    return fair


def _note_timing(timing: Timing, first: Timing) -> None:
    """Note the timing that decides. A plot's control is that of the first, so that it is the same at every depth."""
    note("prompt tokens", timing.tested.runs[0].prompt_tokens)
    note("first token", f"{1000 * median(run.first_seconds for run in timing.tested.runs):.0f} ms")
    note("speed", Interval.of(timing.speeds()))
    note_series("tested", timing.tested.rates)
    if first.control.rates:
        note_series("control", first.control.rates)
    if timing.control.rates:
        note("speed over the control's", Interval.of(timing.shares()))
        if timing is not first:
            note_series("control with the same fallback", timing.control.rates)


def _own_floor(own: SpeedFloor, timing: Timing) -> Floor:
    """Return the floor for this card and recipe. If the control is below it too, a failure says so."""
    source = own.source
    if timing.control.rates and (control := median(timing.control.rates)) < own.tokens_per_second:
        source += f"; the control has only {control:.4g} too, so the cause may be this machine or the rest of the build"
    return Floor(TOKENS_PER_SECOND, own.tokens_per_second, Timing.speeds, source)


def assert_fast_enough(
    served: ServerUnderTest, run: Run, case_id: str, seed: int, workload: Workload, by_control: Floor
) -> None:
    recipe = served.spec.floor_name
    for name, value in {"card": run.card, "recipe": recipe, "workload": workload}.items():
        note(name, value)
    first = timed(served, workload, seed, run.target.gpu)
    timing = _beside_a_fair_control(first, by_control)

    floors: dict[str, Floor] = {}
    if timing.control.rates:
        floors["compared with the control"] = by_control
    if own := run.floors.speed(run.card, recipe, str(workload)):
        floors[f"its floor is {own.tokens_per_second:g}"] = _own_floor(own, first)
    failing = list(floors.values())  # whether it is slower than the baseline is for the report to say
    if earlier := run.baseline_speeds(case_id).get(TOKENS_PER_SECOND):
        floors["compared with the baseline"] = Floor(TOKENS_PER_SECOND, SLOWER * earlier, Timing.speeds)
    note("judged", ", and ".join(floors) or "not judged")

    try:
        missed = time_until_decided(timing, list(floors.values()))
    finally:
        _note_timing(timing, first)
    note_speed(TOKENS_PER_SECOND, median(timing.speeds()))
    for floor in failing:
        if floor in missed or not missed:
            assert_at_least(floor.figure, floor.interval(timing).median, floor.least, "too-slow", floor.source)
    if not floors:
        raise Inconclusive(
            f"the speed was measured, but there is no control, and no floor for this GPU ({run.card}). "
            'Give --tq-control, or floors from `tqconf calibrate`, or leave speed out with -m "not throughput"'
        )
