"""`tqconf matrix BUILD...`"""

import os
import re
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from tqconf.cli.builds import (
    SUITE_PACKAGES,
    Build,
    apply_patch,
    copy_package,
    digest,
    link_suite,
    locate,
    state_of,
    state_of_environment,
)
from tqconf.cli.run import run_cases
from tqconf.core.errors import BadInput, HarnessError
from tqconf.core.gpus import visible_gpus
from tqconf.core.paths import FIXTURES, SUITES
from tqconf.core.user_files import read_text
from tqconf.report import summary
from tqconf.report.files import read_report, remove_report
from tqconf.report.markdown import table
from tqconf.report.model import EXIT_CODES, Report
from tqconf.spec.catalog import faults

# Any other variable may be one that a plugin reads.
_OF_THE_SESSION = re.compile(r"_|OLDPWD|SHLVL|COLUMNS|LINES|TERM\w*|(SSH|TMUX|XDG_SESSION|GITHUB|RUNNER|ACTIONS)\w*")


def _inputs(python: str, diff: str | None, arguments: list[str]) -> str:
    """Return a digest of all that a verdict depends on: the environment, the suite, the options and the GPUs."""
    named = [Path(word.partition("=")[2] or word) for word in arguments]
    files = [path / "report.json" if path.is_dir() else path for path in named if os.path.exists(path)]
    variables = sorted(item for item in os.environ.items() if not _OF_THE_SESSION.fullmatch(item[0]))
    gpus = [(gpu.uuid, gpu.name, gpu.driver) for gpu in visible_gpus()]
    suite = state_of(*SUITE_PACKAGES, SUITES, FIXTURES, *files)
    return digest(python, state_of_environment(python), diff, arguments, variables, gpus, suite)


def _report(build: Build, diff: str | None, arguments: list[str], folder: Path) -> Report:
    """Run the cases on a copy of a build's vLLM, unless a finished run had the same inputs."""
    python = build.prepare_python()
    key = _inputs(python, diff, arguments)
    stamp = folder / "key"
    if stamp.is_file() and stamp.read_text() == key and (folder / "report.json").is_file():
        return read_report(folder)
    stamp.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="tqconf-") as name:
        link_suite(Path(name))
        copy = copy_package(locate(python, "vllm"), Path(name))
        if diff:
            apply_patch(diff, copy)
        programs = os.pathsep.join([str(build.venv / "bin" if build.venv else Path(python).parent), os.environ["PATH"]])
        environment = {**os.environ, "PATH": programs}
        arguments = ["--tq-subject=vllm", *arguments]
        report = run_cases(arguments, folder, python=python, search_path=[Path(name)], environment=environment)
    if report.complete:
        stamp.write_text(key)
    return report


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
    builds = list(dict.fromkeys(map(Build.parse, options.builds)))
    if len({build.name for build in builds}) < len(builds):
        raise BadInput("two builds have the same name, so their reports would overwrite each other")
    diffs: dict[str, str | None] = {"": None} | ({"+patch": read_text(options.patch, 16)} if options.patch else {})
    reports: dict[str, Report | None] = {}
    for build in builds:
        for suffix, diff in diffs.items():
            name = build.name + suffix
            try:
                reports[name] = latest = _report(build, diff, options.pytest, options.output / name)
                print(f"tqconf: {name}: {summary.headline(latest)}", file=sys.stderr)
            except HarnessError as error:
                remove_report(options.output / name)
                reports[name] = None
                print(f"tqconf: {name}: {error}", file=sys.stderr)
    print(_table(reports))
    scopes = {(report.scope.target, report.scope.emulated) for report in reports.values() if report and report.results}
    for name, report in reports.items():
        if report and (report.scope.deselected or report.scope.paths):
            print(f"\nOnly some cases were selected for {name}, so it may have faults that have no row.")
    print("\n" + ", ".join(f"For {target}{', emulated' if emulated else ''}." for target, emulated in scopes))
    judged = [report for name, report in reports.items() if name.endswith("+patch") or not options.patch]
    verdicts = {report.verdict if report else "incomplete" for report in judged}
    return EXIT_CODES["fail" if "fail" in verdicts else "incomplete" if "incomplete" in verdicts else "pass"]
