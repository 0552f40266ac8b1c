"""`tqconf calibrate`"""

from argparse import Namespace

from tqconf.outcomes.errors import HarnessError
from tqconf.report.model import EXIT_CODES
from tqconf.runner.runs import run_cases
from tqconf.spec.floors import read_floors, record_floors
from tqconf.speed.calibration import floors_of


def main(options: Namespace) -> int:
    """Record a floor for each speed case that does not fail: the speed of wrong output is worth nothing."""
    if options.output.exists():
        read_floors(options.output)  # so that a broken file is refused before the run
    report = run_cases(["--tq-marked=sets_floors", *options.pytest])
    floors = floors_of([result for result in report.results if result.has_trusted_speed])
    if floors:
        record_floors(options.output, floors)
        print(f"Recorded {len(floors)} floors. Use them with --tq-floors={options.output}")
    elif report.verdict != "fail":
        raise HarnessError("no speed was measured, so no floor was recorded")
    return EXIT_CODES["pass" if report.verdict != "fail" and report.complete_but_for_speeds else report.verdict]
