"""`tqconf calibrate`"""

import datetime
import tempfile
from argparse import Namespace
from pathlib import Path

from tqconf.checks.steadiness import SLOW
from tqconf.cli.run import run_cases
from tqconf.floors import SpeedFloor, check_floors, record_floors
from tqconf.outcomes import HarnessError
from tqconf.report.model import EXIT_CODES


def main(options: Namespace) -> int:
    """Only a case that passed gives a floor: the speed of wrong output is worth nothing."""
    check_floors(options.output)
    with tempfile.TemporaryDirectory(prefix="tqconf-") as folder:
        report = run_cases(["suites/e2e/test_throughput.py", *options.pytest], Path(folder))
    floors = [
        SpeedFloor(
            **{name: result.facts[name] for name in ("card", "recipe", "workload")},
            tokens_per_second=float(f"{SLOW * speed:.4g}"),
            source=f"{SLOW:.0%} of {speed:g}, measured on {datetime.date.today()}",
        )
        for result in report.results
        if result.outcome == "passed" and (speed := result.speeds.get("tokens/s"))
    ]
    if floors:
        record_floors(options.output, floors)
        print(f"Recorded {len(floors)} floors. Use them with --tq-floors={options.output}")
    elif report.verdict != "fail":
        raise HarnessError("no speed was measured, so no floor was recorded")
    return EXIT_CODES[report.verdict]
