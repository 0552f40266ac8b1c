"""Gather results in the controlling process, and end the run with a verdict."""

import platform
import signal
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import pytest

from tqconf.plugin.state import Findings, Run
from tqconf.report import summary
from tqconf.report.files import write_report
from tqconf.report.model import BAD_USAGE, EXIT_CODES, Report, Result, Scope
from tqconf.report.secrets import scrub

UNFINISHED = "The run did not finish."


def report_folder(config: pytest.Config) -> Path | None:
    option = config.getoption("tq_report")
    return config.invocation_params.dir / Path(option).expanduser() if option else None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "machine": platform.machine()}
    for name in ("turboquant-conformance", "torch", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


class Reporter:
    def __init__(self, config: pytest.Config, subject: str, arch: int | None) -> None:
        self._config, self._folder = config, None if config.getoption("collectonly") else report_folder(config)
        self._results: dict[str, Result] = {}
        self._findings = Findings()
        selection = [f"{flag} {value}" for flag in ("-m", "-k") if (value := config.getoption(flag))]
        seed = config.getoption("tq_seed")
        rerun = [f"--tq-subject={subject}", *([f"--tq-seed={seed}"] if seed else [])]
        scope = Scope(
            f"sm{arch}" if arch else None, config.getoption("tq_device") == "cpu", " ".join(selection), seed, rerun
        )
        self._report = Report({"name": subject}, scope, _versions())
        try:  # now, so that no earlier run's verdict survives this one being killed
            self._write(replace(self._report, problems=[UNFINISHED]))
        except OSError as error:
            raise pytest.UsageError(f"--tq-report: cannot write to {self._folder}: {error.strerror}") from None

    def give_up(self, problem: str) -> NoReturn:
        self._report.problems.append(problem)
        self._write(self._report)
        pytest.exit(f"{problem}\n{summary.headline(self._report)}", EXIT_CODES["incomplete"])

    def start(self, run: Run) -> None:
        self._run, self._findings = run, run.findings
        target, scope, option = run.target, self._report.scope, self._config.option
        scope.target, scope.emulated = f"sm{target.arch}", target.card is None
        if run.selection.arch:
            scope.rerun_options += ["-m", scope.target]
        if target.card:
            self._report.environment |= {"gpu": target.card.name, "driver": target.card.driver}
        if scope.emulated or option.tq_device != "auto":
            scope.rerun_options.append(f"--tq-device={'cpu' if scope.emulated else option.tq_device}")
        if option.collectonly:
            return
        if option.tbstyle == "auto":  # the summary explains each failure; --tb brings tracebacks back
            option.tbstyle = "no"
        if option.reportchars == "fE":
            option.reportchars = "N"
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        self._config.pluginmanager.register(self)

    def _write(self, report: Report) -> None:
        if self._folder:
            write_report(report, self._folder)

    def pytest_report_header(self) -> str:
        target = self._run.target
        where = f"on {target.card.name}" if target.card else "emulated on the CPU"
        return f"tqconf: {target.subject} for sm{target.arch}, {where}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["tqconf"] = self._run.target.to_dict()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from tqconf.plugin.scheduling import SharingScheduling

        return SharingScheduling(config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._findings.cases = dict.fromkeys(ids) | self._findings.cases

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).get("tqconf"):
            self._findings = Findings(**sent | {"subject": sent["subject"] or self._findings.subject})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._report.problems.append(scrub(f"Cannot collect {report.nodeid}: {report.longreprtext.strip()[-300:]}"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if fields := getattr(report, "tqconf_result", None):
            result = Result(**fields)
        elif report.failed:
            result = Result(report.nodeid, None, "error", message="the process that ran this case died")
        else:
            return
        earlier = self._results.get(result.id)
        if earlier is None or earlier.outcome != "failed":  # a teardown's error must not hide a failure
            self._results[result.id] = result

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        report, findings = self._report, self._findings
        for case, requirement in findings.cases.items():
            result = self._results.get(case) or Result(case, None, "skipped", message="the run ended before this case")
            report.results.append(replace(result, requirement=result.requirement or requirement))
        report.subject |= findings.subject
        report.scope.left_out, report.scope.deselected = findings.left_out, findings.deselected
        if exitstatus in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
            report.problems.append(UNFINISHED)
        self._write(report)
        session.exitstatus = BAD_USAGE if exitstatus == pytest.ExitCode.USAGE_ERROR else EXIT_CODES[report.verdict]

    def pytest_unconfigure(self) -> None:
        """The verdict is the last thing printed, however the run ended."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None:
            report = self._report
            written = f"\nreport: {self._folder / 'report.md'}" if self._folder else ""
            terminal.write_line(f"\n{summary.text(report)}{written}\n")
            colour = {"pass": "green", "fail": "red", "incomplete": "yellow"}[report.verdict]
            terminal.write_line(summary.headline(report), bold=True, **{colour: True})
