"""Gather results in the controlling process, and end the run with a verdict."""

import pickle
import platform
import shlex
import signal
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import pytest

from tqconf import __version__
from tqconf.core.environment import tuning_variables
from tqconf.core.errors import BadInput
from tqconf.core.paths import ROOT
from tqconf.core.redaction import redact, redact_settings
from tqconf.plugin.options import RunOptions, path_option
from tqconf.plugin.state import Collected, Run
from tqconf.report import summary
from tqconf.report.files import write_report
from tqconf.report.model import BAD_USAGE, EXIT_CODES, Report, Result, Scope
from tqconf.servers.recipe_files import DEFAULT_LAUNCH

UNFINISHED = "The run did not finish."
_REPEATED = ("seed", "recipe", "canary", "server", "control", "may_crash", "floors")  # in a rerun


def _empty_report(config: pytest.Config, options: RunOptions) -> Report:
    """Return what can be said of a run from its options alone."""
    option = config.option
    rerun = [f"--tq-subject={options.subject}"] if not (option.tq_server or option.tq_recipe) else []
    for name in _REPEATED:
        if value := config.getoption(f"tq_{name}"):
            rerun.append(redact(f"--tq-{name.replace('_', '-')}" + ("" if value is True else f"={value}")))
    named = [argument.partition("::") for argument in config.args]
    paths = [f"{Path(file).resolve().relative_to(ROOT)}{colons}{case}" for file, colons, case in named]
    scope = Scope(
        target=f"sm{options.arch}" if options.arch else None,
        emulated=option.tq_device == "cpu" and options.kind.uses_torch,
        selection=" ".join(f"{flag} {value}" for flag in ("-m", "-k") if (value := config.getoption(flag))),
        seed=option.tq_seed,
        rerun_options=rerun,
        paths=[] if "suites" in paths else paths,
    )
    subject = {"name": options.subject} | ({"url": redact(option.tq_server)} if option.tq_server else {})
    environment = {"suite": __version__, "python": platform.python_version(), "machine": platform.machine()}
    for package in ("torch", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            environment[package] = metadata.version(package)
    environment |= redact_settings(tuning_variables())
    if recipe := options.recipe:
        scope.recipe = recipe.name
        scope.ruled_out = [condition for condition, met in recipe.engine.conditions(recipe).items() if not met]
        scope.untested = list(recipe.untested)
        model = recipe.canary.name if recipe.canary else str(recipe.model)
        launch = recipe.launch or DEFAULT_LAUNCH.split()
        subject["command"] = redact(shlex.join([*launch, model, *recipe.flags.words]))
        environment |= redact_settings(dict(recipe.environment))
    return Report(subject, scope, environment)


class Reporter:
    def __init__(self, config: pytest.Config, options: RunOptions) -> None:
        self._config = config
        self._folder = None if config.option.collectonly else path_option(config, "tq_report")
        self._report = _empty_report(config, options)
        self._results: dict[str, Result] = {}
        self._workers = 0
        self._write(replace(self._report, problems=[UNFINISHED]))  # no earlier verdict survives this run being killed

    def give_up(self, problem: str) -> NoReturn:
        self._report.problems.append(problem := redact(problem))
        self._write(self._report)
        pytest.exit(f"{problem}\n{summary.headline(self._report)}", EXIT_CODES["incomplete"])

    def start(self, run: Run) -> None:
        """Complete the report's scope, and take over how pytest ends."""
        self._run = run
        target = run.target
        scope = self._report.scope
        option = self._config.option
        named_by_marker = scope.target is not None
        scope.emulated = target.emulated
        if scope.emulated or target.gpu:
            scope.target = f"sm{target.arch}"
        if named_by_marker:
            scope.rerun_options += ["-m", f"sm{target.arch}"]
        if target.gpu:
            self._report.environment |= {"gpu": target.gpu.name, "driver": target.gpu.driver}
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
        return f"tqconf: {summary.what_and_where(self._report)}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        run = self._run
        gpu = run.gpus[self._workers % len(run.gpus)] if run.gpus else None
        self._workers += 1
        node.workerinput["tqconf"] = pickle.dumps(replace(run, target=replace(run.target, gpu=gpu)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from tqconf.plugin.scheduling import SharingScheduling

        return SharingScheduling(config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._run.collected.cases = dict.fromkeys(ids) | self._run.collected.cases

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).get("tqconf"):
            self._run.collected = Collected(**sent | {"subject": sent["subject"] or self._run.collected.subject})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            problem = f"Cannot collect {report.nodeid}: {report.longreprtext.strip()[-300:]}"
            self._report.problems.append(redact(problem))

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
        report = self._report
        collected = self._run.collected
        for case, requirement in collected.cases.items():
            result = self._results.get(case) or Result(case, None, "skipped", message="the run ended before this case")
            report.results.append(replace(result, requirement=result.requirement or requirement))
        report.subject |= collected.subject
        report.scope.left_out = collected.left_out
        report.scope.presets_left_out = collected.presets_left_out
        report.scope.deselected = collected.deselected
        report.scope.not_selected = collected.not_selected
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
        """Print the verdict last, however the run ended."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None:
            report = self._report
            written = f"\nreport: {self._folder / 'report.html'}" if self._folder else ""
            terminal.write_line(f"\n{summary.text(report)}{written}\n")
            colour = {"pass": "green", "fail": "red", "incomplete": "yellow"}[report.verdict]
            terminal.write_line(summary.headline(report), bold=True, **{colour: True})
