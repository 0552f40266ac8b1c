"""The verdict on a speed, from series that are drawn by a seed and not timed."""

import math
import random
from types import SimpleNamespace

import pytest

from tqconf.outcomes.errors import Inconclusive
from tqconf.speed.intervals import MISS, Interval
from tqconf.speed.timing import RUNS, Decoding, TimedRun, Timing
from tqconf.speed.verdict import Floor, time_until_decided

FLOOR = Floor("tokens/s", 100, Timing.speeds)


class DrawnTiming(Timing):
    """Each series has the next of these median speeds, and the last one stays."""

    def __init__(self, *speeds, noise=0.03, seed=0, together=True):
        source = SimpleNamespace(fits_with_control=lambda spec: together)
        super().__init__(SimpleNamespace(source=source, spec=None), Decoding("shallow", 1), seed, None)
        self._speeds, self._noise, self._random = list(speeds), noise, random.Random(seed)
        self.add_series()

    def add_series(self):
        speed = self._speeds.pop(0) if len(self._speeds) > 1 else self._speeds[0]
        self.tested.runs += [TimedRun(speed * self._random.lognormvariate(0, self._noise), 0, 0) for _ in range(RUNS)]


def verdict(timing):
    try:
        return "fail" if time_until_decided(timing, [FLOOR]) else "pass"
    except Inconclusive:
        return "undecided"


def test_interval_has_the_ranks_of_the_sign_test():
    assert Interval.of(range(1, 21)) == Interval(3, 10.5, 18)
    assert Interval.of(range(1, 101)) == Interval(35, 50.5, 66)
    assert Interval.of(range(1, 10)) == Interval(-math.inf, 5, math.inf)


def test_interval_holds_the_median_of_a_skewed_distribution():
    drawn = random.Random(0)

    intervals = [Interval.of([drawn.expovariate(math.log(2)) for _ in range(40)]) for _ in range(2000)]

    assert sum(not interval.low <= 1 <= interval.high for interval in intervals) <= 2 * MISS * len(intervals)


@pytest.mark.parametrize(
    ("speeds", "expected", "runs"),
    [([120], "pass", 20), ([90], "fail", 40), ([50, 120], "pass", 80), ([100], "undecided", 100)],
    ids=["clearly-above", "clearly-below", "one-busy-series", "on-the-floor"],
)
def test_runs_are_added_until_the_interval_is_on_one_side(speeds, expected, runs):
    timing = DrawnTiming(*speeds)

    assert (verdict(timing), len(timing.speeds())) == (expected, runs)


@pytest.mark.parametrize(("speed", "mistake"), [(100.01, "fail"), (99.99, "pass")])
def test_noise_at_the_floor_misleads_no_more_often_than_the_five_intervals_miss(speed, mistake):
    verdicts = [verdict(DrawnTiming(speed, noise=0.2, seed=seed)) for seed in range(1000)]

    assert verdicts.count(mistake) <= 5 * MISS * len(verdicts)


def test_servers_that_take_turns_get_only_one_more_series():
    timing = DrawnTiming(100, together=False)

    with pytest.raises(Inconclusive, match=r"after 40 runs, tokens/s is .* too close to its floor of 100"):
        time_until_decided(timing, [FLOOR])
