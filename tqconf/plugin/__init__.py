"""The pytest plugin: options, markers, and putting a run together. It does nothing unless `suites/` is run."""

import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from tqconf.outcomes import HarnessError
from tqconf.paths import ROOT, SUITES
from tqconf.plugin.collecting import Collector
from tqconf.plugin.recording import Recorder
from tqconf.plugin.reporting import Reporter
from tqconf.plugin.state import RUN, Run
from tqconf.report.model import BAD_USAGE
from tqconf.selection import MARKERS, parse_selection
from tqconf.target import DEFAULT_ARCH, Target, check_ready, choose_card, choose_subject


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tqconf", "TurboQuant conformance").addoption
    add("--tq-subject", default="auto", metavar="auto|reference|vllm|module:Class", help="what to test")
    add("--tq-device", default="auto", metavar="auto|cpu|cuda:N", help="where; cpu emulates the target architecture")
    add("--tq-report", metavar="DIR", help="write report.json, report.md and server logs here")
    add("--tq-seed", type=int, default=0, metavar="N", help="seed of all generated inputs")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    try:
        return (yield)
    except pytest.UsageError as error:
        print(*(f"ERROR: {message}" for message in error.args), sep="\n", file=sys.stderr)
        return BAD_USAGE


def _runs_suites(config: pytest.Config) -> bool:
    """Also makes case ids, which start with `suites/`, work from any folder."""
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = ["suites"]
    config.args = [str(ROOT / arg) if Path(arg).parts[:1] == ("suites",) else arg for arg in config.args]
    paths = [(config.invocation_params.dir / arg.partition("::")[0]).resolve() for arg in config.args]
    config.args = [str(SUITES) if path == ROOT else arg for arg, path in zip(config.args, paths, strict=True)]
    outside = [path for path in paths if path != ROOT and not path.is_relative_to(SUITES)]
    if outside and (len(outside) < len(paths) or config.getoption("noconftest")):
        raise pytest.UsageError(f"{outside[0]} is not a conformance case: their ids start with suites/")
    return not outside


def _choose_target(config: pytest.Config, subject: str, arch: int | None) -> Target:
    listing = config.getoption("collectonly")
    try:
        card = choose_card(config.getoption("tq_device"), arch)
    except HarnessError:
        if not listing:
            raise
        card = None
    target = Target(subject, arch or (card.arch if card else DEFAULT_ARCH), card)
    if not listing:
        check_ready(target, processes=config.getoption("numprocesses", None) or 1)
    return target


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.addinivalue_line("markers", "requirement(id): the requirement that a case tests")
    config.addinivalue_line("markers", "needs(feature): left out for a subject without it")
    if config.getoption("help") or config.getoption("markers") or not _runs_suites(config):
        return

    selection = parse_selection(config.getoption("markexpr"))
    if worker := getattr(config, "workerinput", None):
        run = Run(Target.from_dict(worker["tqconf"]), selection)
    else:
        subject = choose_subject(config.getoption("tq_subject"), selection.arch)
        reporter = Reporter(config, subject, selection.arch)
        try:
            run = Run(_choose_target(config, subject, selection.arch), selection)
        except HarnessError as problem:
            reporter.give_up(str(problem))
        reporter.start(run)
    config.stash[RUN] = run
    config.pluginmanager.register(Collector(run))
    config.pluginmanager.register(Recorder())
    config.pluginmanager.import_plugin("tqconf.plugin.fixtures")
