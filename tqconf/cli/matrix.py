"""`tqconf matrix BUILD...`"""

import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from tqconf.cli.builds import Build, apply_patch, digest, link_suite, locate, state_of
from tqconf.cli.run import run_cases
from tqconf.core.environment import tuning_variables
from tqconf.core.errors import BadInput, HarnessError
from tqconf.core.paths import FIXTURES, PACKAGE, SUITES
from tqconf.core.user_files import read_text
from tqconf.report import summary
from tqconf.report.files import read_report
from tqconf.report.markdown import table
from tqconf.report.model import EXIT_CODES, Report
from tqconf.spec.catalog import faults


def _report(build: Build, diff: str | None, arguments: list[str], folder: Path) -> Report:
    """Run the cases on a build, unless a finished run has the same build, patch, options and suite."""
    python = build.prepare_python()
    package = locate(python, "vllm")
    named = [path for word in arguments if (path := Path(word.partition("=")[2] or word)).is_file()]
    key = digest(python, diff, arguments, tuning_variables(), state_of(package, PACKAGE, SUITES, FIXTURES, *named))
    stamp = folder / "key"
    if stamp.is_file() and stamp.read_text() == key and (folder / "report.json").is_file():
        return read_report(folder)
    stamp.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="tqconf-") as name:
        link_suite(Path(name))
        if diff:
            apply_patch(diff, package, Path(name))
        programs = os.pathsep.join([str(build.venv / "bin" if build.venv else Path(python).parent), os.environ["PATH"]])
        environment = {**os.environ, "PATH": programs}
        arguments = ["--tq-subject=vllm", *arguments]
        report = run_cases(arguments, folder, python=python, search_path=[Path(name)], environment=environment)
    if report.complete:
        stamp.write_text(key)
    return report


def _table(reports: dict[str, Report | None]) -> str:
    """Tabulate fault by build. X is a failure, and ? is none in a run that did not judge every case."""
    seen = {result.cause for report in reports.values() if report for result in report.failures()}

    def cell(cause: str, report: Report | None) -> str:
        if report and any(result.cause == cause for result in report.failures()):
            return "X"
        return "." if report and report.complete else "?"

    causes = [slug for slug in faults() if slug in seen] + sorted(seen - faults().keys())
    rows = [[f"`{cause}`", *(cell(cause, report) for report in reports.values())] for cause in causes]
    verdicts = [report.verdict if report else "not run" for report in reports.values()]
    return table(["Fault", *reports], [*rows, ["verdict", *verdicts]])


def main(options: Namespace) -> int:
    builds = list(dict.fromkeys(map(Build.parse, options.builds)))
    if len({build.name for build in builds}) < len(builds):
        raise BadInput("two builds have the same name, so their reports would overwrite each other")
    diffs: dict[str, str | None] = {"": None} | ({"+patch": read_text(options.patch, 16)} if options.patch else {})
    reports: dict[str, Report | None] = {}
    for build in builds:
        for suffix, diff in diffs.items():
            name = build.name + suffix
            try:
                reports[name] = report = _report(build, diff, options.pytest, options.output / name)
                print(f"tqconf: {name}: {summary.headline(report)}", file=sys.stderr)
            except HarnessError as error:
                reports[name] = None
                print(f"tqconf: {name}: {error}", file=sys.stderr)
    print(_table(reports))
    scopes = {(report.scope.target, report.scope.emulated) for report in reports.values() if report}
    print("\n" + ", ".join(f"For {target}{', emulated' if emulated else ''}." for target, emulated in scopes))
    judged = [report for name, report in reports.items() if name.endswith("+patch") or not options.patch]
    verdicts = {report.verdict if report else "incomplete" for report in judged}
    return EXIT_CODES["fail" if "fail" in verdicts else "incomplete" if "incomplete" in verdicts else "pass"]
