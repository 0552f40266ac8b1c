"""The pytest plugin: options, markers, and putting a run together. It does nothing unless `suites/` is run."""

import pickle
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from tqconf.core.errors import BadInput, HarnessError
from tqconf.core.paths import ROOT, SUITES
from tqconf.core.redaction import redact
from tqconf.plugin.collecting import Collector
from tqconf.plugin.markers import INTERNAL_MARKERS
from tqconf.plugin.options import RunOptions, add_options
from tqconf.plugin.recording import Recorder
from tqconf.plugin.reporting import Reporter
from tqconf.plugin.selection import MARKERS
from tqconf.plugin.state import RUN, Run
from tqconf.report.model import BAD_USAGE


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    try:
        return (yield)
    except pytest.UsageError as error:
        print(*(redact(f"ERROR: {message}") for message in error.args), sep="\n", file=sys.stderr)
        return BAD_USAGE


def _runs_suites(config: pytest.Config) -> bool:
    """Tell whether the arguments name conformance cases, and make their ids work from any folder."""
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = ["suites"]
    config.args = [str(ROOT / arg) if Path(arg).parts[:1] == ("suites",) else arg for arg in config.args]
    paths = [(config.invocation_params.dir / arg.partition("::")[0]).resolve() for arg in config.args]
    config.args = [str(SUITES) if path == ROOT else arg for arg, path in zip(config.args, paths, strict=True)]
    outside = [path for path in paths if path != ROOT and not path.is_relative_to(SUITES)]
    if outside and (len(outside) < len(paths) or config.getoption("noconftest")):
        raise pytest.UsageError(f"{outside[0]} is not a conformance case: their ids start with suites/")
    return not outside


def _start(config: pytest.Config) -> Run:
    try:
        options = RunOptions(config)
        reporter = Reporter(config, options)
        run = options.prepare()
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    except HarnessError as problem:
        reporter.give_up(str(problem))
    reporter.start(run)
    return run


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in (MARKERS | INTERNAL_MARKERS).items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("help") or config.getoption("markers") or not _runs_suites(config):
        return

    worker = getattr(config, "workerinput", None)
    run: Run = pickle.loads(worker["tqconf"]) if worker else _start(config)
    config.stash[RUN] = run
    config.pluginmanager.register(Collector(run))
    config.pluginmanager.register(Recorder(run))
    config.pluginmanager.import_plugin("tqconf.plugin.fixtures")
