"""Decode speed: against an unquantized control in the same run, against a floor for the card, and over time."""

import pytest

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.outcomes.measurements import note
from tqconf.plugin.markers import asks_control, needs, ranks_variants, requirement, sets_floors
from tqconf.plugin.state import Run
from tqconf.spec.needs import Need
from tqconf.speed.steadiness import unsteadiness
from tqconf.speed.timing import Decoding, record_series

from .speed_checks import assert_fast_enough, share_of_the_control, timed

pytestmark = [pytest.mark.throughput, sets_floors, needs(Need.HTTP_SERVER, Need.TIMING)]
HEAVY = [("deep", 1), ("shallow", 2), ("shallow", 4)]


@requirement("E2E-4")
@pytest.mark.parametrize(
    ("depth", "concurrency"),
    [
        pytest.param("shallow", 1, marks=ranks_variants),
        *(pytest.param(*row, marks=needs(Need.MAY_CRASH)) for row in HEAVY),
    ],
)
@asks_control(lambda case: record_series(case, Decoding(**case.parameters)))
def test_decode_speed(served: ServerUnderTest, run: Run, case_id: str, seed: int, depth: str, concurrency: int) -> None:
    assert_fast_enough(served, run, case_id, seed, Decoding(depth, concurrency), share_of_the_control(run))


@requirement("E2E-12")
@asks_control(lambda case: record_series(case, Decoding("shallow", 1)))
def test_speed_is_steady(served: ServerUnderTest, run: Run, seed: int) -> None:
    timing = timed(served, Decoding("shallow", 1), seed, run.target.gpu)
    if unsteadiness(timing.tested.rates):  # a busy moment on the machine can bend one series
        timing.add_series()

    note("tokens/s in each run", " ".join(f"{rate:.0f}" for rate in timing.tested.rates))
    if found := unsteadiness(timing.tested.rates):
        steady = not unsteadiness(timing.control.rates) if timing.control.rates else None
        raise blame_by_control(Violation(*found), control_passes=steady, if_shared=Inconclusive)
