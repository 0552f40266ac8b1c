"""The fixtures that cases take. Imports that pull in torch wait until a case runs, so a run can stop at once."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing, nullcontext
from operator import methodcaller
from typing import TYPE_CHECKING

import pytest

from tqconf.child import Child
from tqconf.floors import Floors
from tqconf.plugin.options import path_option
from tqconf.plugin.state import RUN, Run, needs_of, setup_of
from tqconf.serving.launching import Launcher
from tqconf.serving.pool import ServerPool
from tqconf.serving.running import RunningServers
from tqconf.serving.served import Served, Servers
from tqconf.subjects import load_subject, own_presets
from tqconf.target import Target

if TYPE_CHECKING:
    from tqconf.drivers.lab import Lab
    from tqconf.subjects.api import Subject


@pytest.fixture(scope="session")
def run(pytestconfig: pytest.Config) -> Run:
    return pytestconfig.stash[RUN]


@pytest.fixture(scope="session")
def target(run: Run) -> Target:
    return run.target


@pytest.fixture(scope="session")
def seed(pytestconfig: pytest.Config) -> int:
    return int(pytestconfig.getoption("tq_seed"))


@pytest.fixture(scope="session")
def subject(run: Run) -> Subject:
    loaded = load_subject(run.target)
    run.findings.subject = loaded.describe()
    return loaded


@pytest.fixture(scope="module")
def child(run: Run) -> Iterator[Child]:
    """One for each file, since planning leaves a process unfit for compiling."""
    with closing(Child(run.target)) as process:
        run.findings.subject = run.findings.subject or process.call(methodcaller("describe"))
        yield process


@pytest.fixture
def preset() -> None:
    """For a case that has no such parameter, unless the subject brings its own presets."""


@pytest.fixture
def lab(run: Run, subject: Subject, seed: int, preset: str | None) -> Iterator[Lab]:
    from tqconf.drivers.lab import Lab

    if run.context_lost:
        pytest.skip("an earlier case killed this process's CUDA context")
    lab = Lab(subject, run.target, seed, preset if own_presets(run.target) else None)
    yield lab
    run.context_lost = not lab.clean_up()


@pytest.fixture(scope="session")
def floors(run: Run) -> Floors:
    return run.floors


@pytest.fixture(scope="session")
def card(target: Target) -> str:
    """What floors are kept under. Nothing tells which card a running server has."""
    return target.card.name if target.card else "unknown"


@pytest.fixture
def earlier_speeds(request: pytest.FixtureRequest, run: Run) -> dict[str, float]:
    """What the baseline has for this case."""
    return run.baseline.speeds.get(request.node.nodeid, {}) if run.baseline else {}


@pytest.fixture(scope="package")
def servers(request: pytest.FixtureRequest, run: Run, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Servers]:
    config, target = request.config, run.target
    seconds, capture = config.getoption("tq_timeout"), config.pluginmanager.getplugin("capturemanager")
    if target.subject == "reference":
        request.getfixturevalue("subject")
        from tqconf.subjects.reference_model import InProcessModels

        yield InProcessModels(target.device)
    elif config.getoption("tq_server"):
        yield RunningServers(seconds)
    else:
        if target.subject == "vllm" and not run.findings.subject:
            with closing(Child(target)) as child:  # which makes no CUDA context
                run.findings.subject = child.call(methodcaller("describe"))

        def progress(line: str) -> None:
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                print(f"\ntqconf: {line}", end="", file=sys.stderr, flush=True)

        wanted = []
        for item in request.session.items:
            if setup := setup_of(item):
                compares = "control" in needs_of(item) or item.get_closest_marker("throughput")
                wanted += [setup, *([setup.control] if setup.control and compares else [])]
        logs = (path_option(config, "tq_report") or tmp_path_factory.getbasetemp()) / "logs"
        with closing(ServerPool(Launcher(target.card), wanted, logs, seconds, progress)) as pool:
            yield pool


@pytest.fixture
def served(request: pytest.FixtureRequest, run: Run, servers: Servers) -> Iterator[Served]:
    served = Served(servers, request.param)
    yield served
    if run.target.subject == "server" and not run.findings.subject:
        run.findings.subject = servers.describe(served.setup)


@pytest.fixture(autouse=True)
def _turn_on_the_card(request: pytest.FixtureRequest, target: Target) -> Iterator[None]:
    alone = request.node.get_closest_marker("throughput") is not None
    with target.card.turn(alone=alone) if target.card else nullcontext():
        yield
