"""Run a subject's cases in worker processes, so that the run outlives a subject that exits, crashes or hangs."""

import json
import os
import pickle
import sys
import tempfile
from collections.abc import Generator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from tqconf.diagnosis.machine import machine_fault_in_message
from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.outcomes import watchdog
from tqconf.outcomes.blame import blame_for_death
from tqconf.outcomes.measurements import Notes
from tqconf.plugin.markers import server_of
from tqconf.plugin.recording import attach, result_of
from tqconf.plugin.state import Collected, Run
from tqconf.report.model import EXIT_CODES
from tqconf.text.user_files import replace_file

LOAD_FACTOR = 3  # times --tq-timeout, for importing a subject
LEAST_LOAD_SECONDS = 120  # however short that is
# It removes `assert` statements, but vLLM catches their exceptions to learn what is set up. Only servers get it.
OPTIMIZE = "PYTHONOPTIMIZE"


class Supervisor:
    """The controlling process's half. xdist replaces a worker that dies, and this says what became of its case."""

    def __init__(self, config: pytest.Config, run: Run) -> None:
        self._config = config
        self._run = run
        self._scratch = tempfile.TemporaryDirectory(prefix="tqconf-workers-")
        self._folder = Path(self._scratch.name)
        self._started = 0
        self._ready: set[Any] = set()
        config.add_cleanup(self._scratch.cleanup)
        option = config.option
        debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
        if run.target.kind.adapter and hasattr(option, "tx") and not (option.tx or option.collectonly or debugging):
            option.numprocesses, option.dist, option.tx = 1, "load", ["popen"]
        option.maxworkerrestart = sys.maxsize  # each restart ends one case, so there is an end to them
        if run.target.kind.adapter and getattr(option, "tx", None):
            os.environ.pop(OPTIMIZE, None)
        elif run.target.kind.adapter and sys.flags.optimize and not option.collectonly:
            run.problems.append(f"A subject needs its assert statements: unset {OPTIMIZE}, and drop Python's -O.")
            pytest.exit(run.problems[-1], EXIT_CODES["incomplete"])

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        run = self._run
        gpu = run.gpus[self._started % len(run.gpus)] if run.gpus else None
        self._started += 1
        node.workerinput["tqconf"] = pickle.dumps(replace(run, target=replace(run.target, gpu=gpu)))
        node.workerinput["tqconf_folder"] = str(self._folder)
        node.workerinput["tqconf_for_servers"] = {k: v for k, v in USER_ENVIRONMENT.items() if k == OPTIMIZE}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from tqconf.plugin.scheduling import SharingScheduling

        return SharingScheduling(config, log, self._run)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._ready.add(node)
        if (file := self._folder / "collected.json").exists():
            self._run.collected = Collected(**json.loads(file.read_text()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if getattr(node, "workeroutput", {}).get("exitstatus") == pytest.ExitCode.USAGE_ERROR:
            raise pytest.UsageError("an argument names a case that is not found, or -k cannot be read")
        if error:
            self._death = watchdog.Death.read(self._folder / node.gateway.id)
            if node not in self._ready:  # so would its replacement
                self._run.problems.append(f"While it loaded the subject and the cases, a process {self._death}")
                pytest.exit(self._run.problems[-1])

    def pytest_internalerror(self, excrepr: object) -> None:
        """Name the cause if it is the machine's, as when a worker cannot write. pytest prints only a traceback."""
        raised = str(excrepr).strip().splitlines()
        if fault := next(filter(None, map(machine_fault_in_message, reversed(raised))), None):
            self._run.problems.append(fault)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        report.when = "call"
        result = result_of(self._run, crashitem, blame_for_death(self._death), Notes())
        attach(result, report, self._run, self._config)


class Supervised:
    """A worker's half: it keeps the record, and holds each kernel or engine case to `--tq-timeout`."""

    def __init__(self, workerinput: dict[str, Any], run: Run, seconds: float) -> None:
        self._folder = Path(workerinput["tqconf_folder"])
        self._name = workerinput["workerid"]
        self._run = run
        self._seconds = seconds
        USER_ENVIRONMENT.update(workerinput["tqconf_for_servers"])

    def pytest_sessionstart(self) -> None:
        watchdog.keep_record(self._folder / self._name, max(LOAD_FACTOR * self._seconds, LEAST_LOAD_SECONDS))

    @pytest.hookimpl(tryfirst=True)  # before xdist tells the controller; and after the collector, which registers later
    def pytest_collection_finish(self) -> None:
        replace_file(self._folder / "collected.json", json.dumps(asdict(self._run.collected)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if server_of(item):  # a server's silence is bounded by its client
            return (yield)
        with watchdog.deadline(self._seconds):
            return (yield)
