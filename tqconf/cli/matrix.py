"""`tqconf matrix BUILD...`"""

import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from tqconf.builds import Build, apply_patch, digest, link_suite, locate, state_of
from tqconf.catalog import faults
from tqconf.cli.run import run_cases
from tqconf.outcomes import BadInput, HarnessError
from tqconf.paths import FIXTURES, PACKAGE, SUITES
from tqconf.report import summary
from tqconf.report.files import read_report
from tqconf.report.markdown import table
from tqconf.report.model import EXIT_CODES, Report
from tqconf.userfiles import read_text


def _report(build: Build, diff: str | None, arguments: list[str], folder: Path) -> Report:
    """A finished run counts until the build, the patch, the options or the suite change."""
    python = build.python()
    package = locate(python, "vllm")
    named = [path for word in arguments if (path := Path(word.partition("=")[2] or word)).is_file()]
    tuning = sorted(item for item in os.environ.items() if item[0].startswith(("VLLM_", "GENESIS_", "CUDA_")))
    key, stamp = (
        digest(python, diff, arguments, tuning, state_of(package, PACKAGE, SUITES, FIXTURES, *named)),
        folder / "key",
    )
    if stamp.is_file() and stamp.read_text() == key and (folder / "report.json").is_file():
        return read_report(folder)
    stamp.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="tqconf-") as name:
        link_suite(Path(name))
        if diff:
            apply_patch(diff, package, Path(name))
        programs = os.pathsep.join([str(build.venv / "bin" if build.venv else Path(python).parent), os.environ["PATH"]])
        environment = {**os.environ, "PATH": programs}
        report = run_cases(
            ["--tq-subject=vllm", *arguments], folder, python=python, search_path=[Path(name)], environment=environment
        )
    if report.complete:
        stamp.write_text(key)
    return report


def _table(reports: dict[str, Report | None]) -> str:
    """X is a failure. ? is none in a run that did not judge every case."""
    failing = {
        name: {r.fault or f"{r.requirement} {r.symptom}" for r in report.results if r.outcome == "failed"}
        for name, report in reports.items()
        if report
    }
    seen = set().union(*failing.values())

    def cell(row: str, name: str, report: Report | None) -> str:
        return "X" if row in failing.get(name, ()) else "." if report and report.complete else "?"

    named = [slug for slug in faults() if slug in seen]
    rows = [
        [f"`{row}`", *(cell(row, *column) for column in reports.items())] for row in named + sorted(seen - set(named))
    ]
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
    print("\n" + ", ".join(f"For {target}{', emulated' * emulated}." for target, emulated in scopes))
    judged = [report for name, report in reports.items() if name.endswith("+patch") or not options.patch]
    verdicts = {report.verdict if report else "incomplete" for report in judged}
    return EXIT_CODES["fail" if "fail" in verdicts else "incomplete" if "incomplete" in verdicts else "pass"]
