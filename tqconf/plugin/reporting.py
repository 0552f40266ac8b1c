"""Gather results in the controlling process, and end the run with a verdict."""

import shlex
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import NoReturn

import pytest

from tqconf.outcomes.errors import HarnessError
from tqconf.plugin.options import RunOptions, path_option
from tqconf.plugin.progress import Progress
from tqconf.plugin.scope import add_target, empty_report
from tqconf.plugin.state import Run
from tqconf.recipes.variants import UNCHANGED
from tqconf.report import screen, summary
from tqconf.report.causes import counted
from tqconf.report.files import write_report
from tqconf.report.identity import differences
from tqconf.report.junit import add_open_questions
from tqconf.report.model import BAD_USAGE, EXIT_CODES, OpenQuestion, Quantization, Result, shows_quantization
from tqconf.spec.catalog import requirements
from tqconf.spec.needs import Need
from tqconf.text.bad_input import BadInput
from tqconf.text.output import redacted

UNFINISHED = "The run did not finish."


class Reporter:
    def __init__(self, config: pytest.Config, options: RunOptions) -> None:
        self._config = config
        self._options = options
        self._folder = None if config.option.collectonly else path_option(config, "tq_report")
        self._report = empty_report(config, options)
        self._results: dict[str, Result] = {}
        self._is_ending = False
        if self._folder:  # which is what stays if this run is killed
            write_report(replace(self._report, problems=[UNFINISHED]), self._folder)

    def give_up(self, problem: str | None = None) -> NoReturn:
        """End a run that cannot start, because of this problem or else because of its launch file."""
        report = self._report
        if problem:
            report.problems.append(problem)
        elif file := self._options.file:
            report.open_questions = list(file.open_questions(report, None, self._options.arch))
        self._write()
        pytest.exit("\n".join([*summary.notices(report), summary.headline(report)]), EXIT_CODES["incomplete"])

    def start(self, run: Run) -> None:
        """Complete the report's scope, hold the baseline against it, and take over how pytest ends."""
        self._run = run
        option = self._config.option
        add_target(self._report, run, self._options, option.tq_device)
        if run.baseline and (found := differences(run.baseline.made_for, self._report.scope.made_for)):
            advice = "Run without it, and give that report to `tqconf baseline`."
            raise HarnessError("\n  ".join([f"{run.baseline.name} was made for another run. {advice}", *found]))
        if option.collectonly:
            return
        if option.tbstyle == "auto":  # the summary explains each failure; --tb brings tracebacks back
            option.tbstyle = "no"
        if option.reportchars == "fE":
            option.reportchars = "N"
        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(ending) != signal.SIG_IGN:
                signal.signal(ending, self._interrupt)
        self._config.pluginmanager.register(self)
        self._config.pluginmanager.register(Progress(self._config, run))

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """End the run. While it stops its servers and writes its report, only another Ctrl-C cuts that short."""
        if number == signal.SIGINT or not self._is_ending:
            self._is_ending = True
            raise KeyboardInterrupt

    def _write(self) -> None:
        try:
            if self._folder:
                write_report(self._report, self._folder)
        except BadInput as error:  # the terminal still gets the results
            self._report.problems.append(str(error))
            if self._folder:
                with suppress(BadInput):  # a report that only says why there is no other may still fit
                    write_report(
                        replace(empty_report(self._config, self._options), problems=[str(error)]), self._folder
                    )
            self._folder = None

    def pytest_sessionstart(self) -> None:
        """Have pytest show a case by its id, which works from any folder, and not by the way from here to its file."""
        self._config.__dict__["cwd_relative_nodeid"] = lambda nodeid: nodeid
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.startpath = self._config.rootpath

    def pytest_report_header(self) -> str:
        return f"tqconf: {summary.what_and_where(self._report)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        _redact(report)
        if report.failed:
            self._run.problems.append(f"Cannot collect {report.nodeid}: {report.longreprtext.strip()[-300:]}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        _redact(report)
        self._report.subject |= getattr(report, "tqconf_subject", {})
        if fields := getattr(report, "tqconf_result", None):
            earlier = self._results.get(report.nodeid)
            if earlier is None or earlier.outcome != "failed":  # a teardown's error must not hide a failure
                self._results[report.nodeid] = Result(**fields)

    def _quantization(self) -> Quantization | None:
        """Say whether the run showed that its server's cache is quantized. None if it served no model, or variants."""
        results = self._report.results
        showing = [id for id, requirement in requirements().items() if requirement.shows_quantization]
        is_symbolic = any(server.is_emulated for server in self._run.servers)
        if self._config.option.tq_change or is_symbolic or not any(result.is_served for result in results):
            return None
        if shows_quantization(results):
            return "shown"
        if self._run.assume_quantized:
            return "assumed"
        return "not shown" if set(showing) & set(self._run.collected.selected_requirements) else "not selected"

    def _open_questions(self) -> list[OpenQuestion]:
        """Return what the run has assumed, dropped or left unjudged, beside the cases that ended in an error."""
        option, report = self._config.option, self._report
        questions: list[OpenQuestion] = []
        if (file := self._options.file) and option.tq_change in ([], [UNCHANGED]):
            questions += file.open_questions(report, self._run.target.gpu, self._options.arch)
        if spared := [case for case, needs in report.scope.unmet_needs.items() if needs[0] == Need.MAY_CRASH.slug]:
            found = f"{counted(len(spared), 'case')} did not run, since batches and long prompts can crash a server."
            command = shlex.join(["tqconf", "run", *report.scope.rerun_options, "--tq-may-crash"])
            questions.append(OpenQuestion(found, f"when a crash would do no harm: {command}"))
        if "judges_deployments" in option.tq_marked and (
            report.scope.deselected or (report.scope.paths and not option.tq_change)
        ):
            found = "The options leave out some of the cases."
            questions.append(OpenQuestion(found, shlex.join(file.commands.same) if file else "drop those options"))
        return questions

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        report = self._report
        collected = self._run.collected
        for case, requirement in collected.cases.items():
            not_run = Result(case, requirement, "skipped", message="the run ended before this case")
            report.results.append(self._results.get(case, not_run))
        report.scope.left_out = collected.left_out
        report.scope.unmet_needs = collected.unmet_needs
        report.scope.presets_left_out = collected.presets_left_out
        report.scope.deselected = collected.deselected
        report.scope.not_selected = collected.not_selected
        report.scope.quantization = self._quantization()
        report.problems += self._run.problems
        report.open_questions = self._open_questions()
        if exitstatus in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
            report.problems.append(UNFINISHED)
        elif baseline := self._run.baseline:
            report.baseline = baseline.compare(report)
            if not report.problems and baseline.matches_nothing(report):
                report.problems.append(f"No entry of {baseline.name} is for a case of this run.")
        self._write()
        session.exitstatus = BAD_USAGE if exitstatus == pytest.ExitCode.USAGE_ERROR else EXIT_CODES[report.verdict]

    def pytest_unconfigure(self) -> None:
        """Print the verdict last, however the run ended."""
        junit = self._config.getoption("xmlpath", None) and path_option(self._config, "xmlpath")
        if junit and junit.is_file() and self._report.verdict == "incomplete":
            add_open_questions(self._report, junit)
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None:
            report = redacted(self._report)
            page = self._folder / "report.html" if self._folder else None
            terminal.write_line(f"\n{screen.render(report, shutil.get_terminal_size(), page)}\n")
            colour = {"pass": "green", "fail": "red", "incomplete": "yellow"}[report.verdict]
            terminal.write_line(summary.headline(report), bold=True, **{colour: True})
            terminal.flush()


def _redact(report: pytest.TestReport | pytest.CollectReport) -> None:
    """Remove secrets from a traceback and from captured output, before the terminal, JUnit or any plugin reads them."""
    if isinstance(report.longrepr, tuple):
        report.longrepr = redacted(report.longrepr)
    elif report.longrepr:
        report.longrepr = redacted(str(report.longrepr))
    report.sections = redacted(report.sections)
