"""`tqconf matrix BUILD...`"""

import sys
from argparse import Namespace
from collections import defaultdict

from tqconf.builds.installing import parse_builds
from tqconf.builds.reports import report_on
from tqconf.outcomes.errors import HarnessError
from tqconf.report import summary
from tqconf.report.files import remove_report
from tqconf.report.markdown import table
from tqconf.report.model import EXIT_CODES, Report
from tqconf.spec.catalog import faults
from tqconf.text.user_files import read_text


def _table(reports: dict[str, Report | None]) -> str:
    """Tabulate fault by build. A dot takes evidence: the cases that show the fault elsewhere are clear here."""
    cases_of: dict[str, set[str]] = defaultdict(set)
    for failure in (result for report in reports.values() if report for result in report.failures()):
        cases_of[failure.cause].add(failure.id)
    seen = cases_of.keys()
    for slug in seen & faults().keys():  # where a fault's own case shows it, that one decides
        cases_of[slug] = cases_of[slug] & {f"suites/{faults()[slug].case}"} or cases_of[slug]

    def cell(cause: str, report: Report | None) -> str:
        if report and any(result.cause == cause for result in report.failures()):
            return "X"
        clear = (
            {result.id for result in report.results if result.outcome in ("passed", "unsupported")} if report else set()
        )
        return "." if cases_of[cause] <= clear else "?"

    causes = [slug for slug in faults() if slug in seen] + sorted(seen - faults().keys())
    rows = [[f"`{cause}`", *(cell(cause, report) for report in reports.values())] for cause in causes]
    verdicts = [report.verdict if report else "not run" for report in reports.values()]
    return table(["Fault", *reports], [*rows, ["verdict", *verdicts]])


def main(options: Namespace) -> int:
    builds = parse_builds(options.builds)
    diffs: dict[str, str | None] = {"": None} | ({"+patch": read_text(options.patch, 16)} if options.patch else {})
    reports: dict[str, Report | None] = {}
    for build in builds:
        for suffix, diff in diffs.items():
            name = build.name + suffix
            try:
                reports[name] = latest = report_on(build, options.pytest, options.output / name, diff=diff)
                print(f"tqconf: {name}: {summary.headline(latest)}", file=sys.stderr)
            except HarnessError as error:
                remove_report(options.output / name)
                reports[name] = None
                print(f"tqconf: {name}: {error}", file=sys.stderr)
    print(_table(reports))
    print(
        "\nX: it has the fault. A dot: it does not. ?: not judged. `tqconf compare` tells what changed between two.",
        file=sys.stderr,
    )
    scopes = {(report.scope.target, report.scope.emulated) for report in reports.values() if report and report.results}
    partial = [name for name, report in reports.items() if report and report.scope.is_narrowed]
    if partial:
        print(f"\nOnly some cases were selected for {', '.join(partial)}, so there may be faults that have no row.")
    print("\n" + ", ".join(f"For {target}{', emulated' if emulated else ''}." for target, emulated in scopes))
    judged = [report for name, report in reports.items() if name.endswith("+patch") or not options.patch]
    verdicts = {report.verdict if report else "incomplete" for report in judged}
    return EXIT_CODES["fail" if "fail" in verdicts else "incomplete" if "incomplete" in verdicts else "pass"]
