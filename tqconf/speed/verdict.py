"""Time a server until its speed is clearly above all of its floors, or clearly below one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tqconf.outcomes.errors import Inconclusive
from tqconf.speed.intervals import Interval
from tqconf.speed.timing import Timing

SERIES_FOR_AN_ALARM = 2  # a busy moment on the machine can slow a whole series
MOST_SERIES = 5
MOST_SERIES_IN_TURNS = 2  # where the server and its control take turns, each series costs boots


@dataclass(frozen=True)
class Floor:
    """The least that the median of a figure may be."""

    figure: str
    least: float
    values: Callable[[Timing], Sequence[float]]  # the figure in each run
    source: str = ""

    def interval(self, timing: Timing) -> Interval:
        return Interval.of(self.values(timing))


def time_until_decided(timing: Timing, floors: Sequence[Floor]) -> list[Floor]:
    """Add runs until the floors can be judged, and return those that are missed. Raise Inconclusive at the limit."""
    most_runs = timing.workload.runs * (MOST_SERIES_IN_TURNS if timing.takes_turns else MOST_SERIES)
    while in_doubt := [floor for floor in floors if floor.interval(timing).low < floor.least]:
        runs = len(timing.tested.rates)
        missed = [floor for floor in in_doubt if floor.interval(timing).high < floor.least]
        if missed and runs >= timing.workload.runs * SERIES_FOR_AN_ALARM:
            return missed
        if runs >= most_runs:
            floor = in_doubt[0]
            raise Inconclusive(
                f"after {runs} runs, {floor.figure} is {floor.interval(timing)}, which is too close to its floor of "
                f"{floor.least:.4g} to decide: is the machine busy?"
            )
        timing.add_series()
    return []
