"""The pytest plugin: options, markers, and putting a run together. It does nothing unless cases are run."""

import os
import pickle
import re
import sys
from collections.abc import Generator

import pytest

from tqconf.outcomes.errors import HarnessError
from tqconf.plugin.case_folders import CASE_FOLDERS, CaseFolders
from tqconf.plugin.collecting import Collector
from tqconf.plugin.markers import INTERNAL_MARKERS
from tqconf.plugin.options import RunOptions, add_options
from tqconf.plugin.recording import Recorder
from tqconf.plugin.reporting import Reporter
from tqconf.plugin.selection import MARKERS
from tqconf.plugin.stale import remove_earlier_report
from tqconf.plugin.state import RUN, Run
from tqconf.plugin.supervising import Supervised, Supervisor
from tqconf.report.model import BAD_USAGE, EXIT_CODES
from tqconf.text.bad_input import BadInput
from tqconf.text.output import redact_terminal

REPORTING = pytest.StashKey[bool]()  # set once the report folder holds this run's report
_NOT_RUNNING = re.compile(r"(?<!\S)(--(co|collect-?only|fixtures|funcargs|markers|cache-show|help|version)|-[hV])\b")


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser)
    config = pluginmanager.get_plugin("pytestconfig")
    assert isinstance(config, pytest.Config)

    def unless_started() -> None:
        if RUN not in config.stash and not config.stash.get(REPORTING, False):
            remove_earlier_report(config.invocation_params.args)

    config.add_cleanup(unless_started)  # for arguments that pytest refuses before any other hook is called


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main() -> Generator[None, int, int]:
    try:
        status = yield
        if hidden := _NOT_RUNNING.search(os.environ.get("PYTEST_ADDOPTS", "")):
            raise pytest.UsageError(f"PYTEST_ADDOPTS has {hidden[0]}, so no case has run")
        return status
    except pytest.UsageError as error:
        redact_terminal()
        print(*(f"ERROR: {message}" for message in error.args), sep="\n", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:  # before pytest's session has begun, or while it ends
        print("ERROR: interrupted", file=sys.stderr)
        return EXIT_CODES["incomplete"]


def _runs_cases(config: pytest.Config) -> bool:
    """Tell whether the arguments name conformance cases, and load the user's own folders of them."""
    try:
        if folders := CaseFolders.of(config):
            folders.load(config)
            config.stash[CASE_FOLDERS] = folders
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    return folders is not None


def _start(config: pytest.Config) -> Run:
    remove_earlier_report(config.invocation_params.args)
    try:
        options = RunOptions(config)
        reporter = Reporter(config, options)
        config.stash[REPORTING] = True
        if options.file and options.file.why_cannot_run:
            reporter.give_up()
        try:
            run = options.prepare()
            reporter.start(run)
        except HarnessError as problem:
            reporter.give_up(str(problem))
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    return run


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in (MARKERS | INTERNAL_MARKERS).items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("help") or config.getoption("markers") or not _runs_cases(config):
        return

    redact_terminal()
    if worker := getattr(config, "workerinput", None):
        run: Run = pickle.loads(worker["tqconf"])
        config.pluginmanager.register(Supervised(worker, run, config.option.tq_timeout))
    else:
        run = _start(config)
        config.pluginmanager.register(Supervisor(config, run))
    config.stash[RUN] = run
    config.pluginmanager.register(Collector(run))
    config.pluginmanager.register(Recorder(run))
    config.pluginmanager.import_plugin("tqconf.plugin.fixtures")
