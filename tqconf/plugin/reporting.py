"""Gather results in the controlling process, and end the run with a verdict."""

import pickle
import shlex
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from tqconf.outcomes import BadInput
from tqconf.paths import ROOT
from tqconf.plugin.options import Request, path_option
from tqconf.plugin.state import Findings, Run
from tqconf.recipes.reach import ruled_out
from tqconf.report import summary
from tqconf.report.environment import describe_machine
from tqconf.report.files import write_report
from tqconf.report.model import BAD_USAGE, EXIT_CODES, Report, Result, Scope
from tqconf.report.secrets import scrub
from tqconf.target import can_be_emulated

UNFINISHED = "The run did not finish."
_REPEATED = ("seed", "recipe", "canary", "server", "control", "may_crash", "floors")  # in a rerun


def _empty_report(config: pytest.Config, request: Request) -> Report:
    arch, recipe, option = request.selection.arch, request.recipe, config.option
    selection = " ".join(f"{flag} {value}" for flag in ("-m", "-k") if (value := config.getoption(flag)))
    rerun = [] if option.tq_server or recipe else [f"--tq-subject={request.subject}"]
    for name in _REPEATED:
        if value := config.getoption(f"tq_{name}"):
            rerun.append(scrub(f"--tq-{name.replace('_', '-')}" + ("" if value is True else f"={value}")))
    emulated = option.tq_device == "cpu" and can_be_emulated(request.subject)
    scope = Scope(f"sm{arch}" if arch else None, emulated, selection, option.tq_seed, rerun)
    named = [arg.partition("::") for arg in config.args]
    paths = [f"{Path(file).resolve().relative_to(ROOT)}{colons}{case}" for file, colons, case in named]
    scope.paths = [] if "suites" in paths else paths
    subject = {"name": request.subject} | ({"url": scrub(option.tq_server)} if option.tq_server else {})
    if recipe:
        scope.recipe, scope.ruled_out, scope.untested = recipe.name, ruled_out(recipe), list(recipe.untested)
        model = recipe.canary.name if recipe.canary else str(recipe.model)
        subject["command"] = scrub(shlex.join([*(recipe.launch or ["vllm", "serve"]), model, *recipe.words]))
    return Report(subject, scope, describe_machine(dict(recipe.environment) if recipe else {}))


class Reporter:
    def __init__(self, config: pytest.Config, request: Request) -> None:
        self._config, self._folder = config, None if config.option.collectonly else path_option(config, "tq_report")
        self._results: dict[str, Result] = {}
        self._findings, self._report, self._workers = Findings(), _empty_report(config, request), 0
        self._write(replace(self._report, problems=[UNFINISHED]))  # no earlier verdict survives this run being killed

    def give_up(self, problem: str) -> NoReturn:
        self._report.problems.append(problem := scrub(problem))
        self._write(self._report)
        pytest.exit(f"{problem}\n{summary.headline(self._report)}", EXIT_CODES["incomplete"])

    def start(self, run: Run) -> None:
        self._run, self._findings = run, run.findings
        target, scope, option = run.target, self._report.scope, self._config.option
        scope.emulated = target.card is None and can_be_emulated(target.subject)
        if scope.emulated or target.card:
            scope.target = f"sm{target.arch}"
        if run.selection.arch:
            scope.rerun_options += ["-m", f"sm{target.arch}"]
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
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(ending) != signal.SIG_IGN:
                signal.signal(ending, signal.default_int_handler)
        self._config.pluginmanager.register(self)

    def _write(self, report: Report) -> None:
        if self._folder:
            write_report(report, self._folder)

    def pytest_report_header(self) -> str:
        target = self._run.target
        if target.subject == "server":
            return f"tqconf: the server {self._report.scope.recipe or self._report.subject['url']}"
        if not (target.card or self._report.scope.emulated):
            return f"tqconf: {target.subject}, on the CPU"
        where = f"on {target.card.name}" if target.card else "emulated on the CPU"
        return f"tqconf: {target.subject} for sm{target.arch}, {where}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        run, self._workers = self._run, self._workers + 1
        card = run.cards[(self._workers - 1) % len(run.cards)] if run.cards else None
        node.workerinput["tqconf"] = pickle.dumps(
            replace(run, target=replace(run.target, card=card), findings=Findings())
        )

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
        report.scope.not_selected = findings.not_selected
        if exitstatus in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
            report.problems.append(UNFINISHED)
        elif self._run.baseline:
            report.baseline = self._run.baseline.compare(report)
        try:
            self._write(report)
        except BadInput as error:  # the terminal still gets the results
            report.problems.append(str(error))
        session.exitstatus = BAD_USAGE if exitstatus == pytest.ExitCode.USAGE_ERROR else EXIT_CODES[report.verdict]

    def pytest_unconfigure(self) -> None:
        """The verdict is the last thing printed, however the run ended."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None:
            report = self._report
            written = f"\nreport: {self._folder / 'report.html'}" if self._folder else ""
            terminal.write_line(f"\n{summary.text(report)}{written}\n")
            colour = {"pass": "green", "fail": "red", "incomplete": "yellow"}[report.verdict]
            terminal.write_line(summary.headline(report), bold=True, **{colour: True})
