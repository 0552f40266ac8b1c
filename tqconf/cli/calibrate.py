"""`tqconf calibrate`"""

import datetime
from argparse import Namespace
from collections.abc import Iterable

from tqconf.cli.run import run_cases
from tqconf.core.errors import HarnessError
from tqconf.report.model import EXIT_CODES, Result
from tqconf.spec.floors import SLOWER, SpeedFloor, read_floors, record_floors


def floors_of(results: Iterable[Result], share: float) -> list[SpeedFloor]:
    """Return a floor at this share of each serving speed that these results have."""
    return [
        SpeedFloor(
            **{name: result.facts[name] for name in ("card", "recipe", "workload")},
            tokens_per_second=float(f"{share * speed:.4g}"),
            source=f"{share:.0%} of {speed:g}, measured on {datetime.date.today()}",
        )
        for result in results
        if (speed := result.speeds.get("tokens/s"))
    ]


def main(options: Namespace) -> int:
    """Record a floor for each speed case that does not fail: the speed of wrong output is worth nothing."""
    if options.output.exists():
        read_floors(options.output)  # so that a broken file is refused before the run
    report = run_cases(["suites/e2e/test_throughput.py", *options.pytest])
    floors = floors_of([result for result in report.results if result.has_trusted_speed], SLOWER)
    if floors:
        record_floors(options.output, floors)
        print(f"Recorded {len(floors)} floors. Use them with --tq-floors={options.output}")
    elif report.verdict != "fail":
        raise HarnessError("no speed was measured, so no floor was recorded")
    return EXIT_CODES["pass" if report.verdict != "fail" and report.complete_but_for_speeds else report.verdict]
