"""`tqconf calibrate`"""

import datetime
from argparse import Namespace
from collections.abc import Iterable

from tqconf.runner.runs import run_cases
from tqconf.outcomes.errors import HarnessError
from tqconf.report.model import EXIT_CODES, Result
from tqconf.spec.floors import SLOWER, SLOWER_WITH_BALLAST, TOKENS_PER_SECOND, SpeedFloor, read_floors, record_floors

TIMED_CASES = [
    "suites/kernels/test_speed.py",
    "suites/engine/test_speed.py",
    "suites/e2e/test_throughput.py",
    "suites/e2e/test_ballast.py",
]


def floors_of(results: Iterable[Result], share: float | None = None) -> list[SpeedFloor]:
    """Return a floor for each speed that these results have: at this share of it, or as close as its noise allows.

    A case with several workloads has each one's name before the unit.
    """
    floors = []
    for result in results:
        own_share = share or (SLOWER_WITH_BALLAST if "ballast" in result.facts else SLOWER)
        for name, speed in result.speeds.items():
            if name.endswith(TOKENS_PER_SECOND):
                floor = SpeedFloor(
                    card=result.facts["card"],
                    recipe=result.facts["recipe"],
                    workload=name.removesuffix(TOKENS_PER_SECOND).strip() or result.facts["workload"],
                    tokens_per_second=float(f"{own_share * speed:.4g}"),
                    source=f"{own_share:.0%} of {speed:g}, measured on {datetime.date.today()}",
                )
                floors.append(floor)
    return floors


def main(options: Namespace) -> int:
    """Record a floor for each speed case that does not fail: the speed of wrong output is worth nothing."""
    if options.output.exists():
        read_floors(options.output)  # so that a broken file is refused before the run
    report = run_cases([*TIMED_CASES, *options.pytest])
    floors = floors_of([result for result in report.results if result.has_trusted_speed])
    if floors:
        record_floors(options.output, floors)
        print(f"Recorded {len(floors)} floors. Use them with --tq-floors={options.output}")
    elif report.verdict != "fail":
        raise HarnessError("no speed was measured, so no floor was recorded")
    return EXIT_CODES["pass" if report.verdict != "fail" and report.complete_but_for_speeds else report.verdict]
