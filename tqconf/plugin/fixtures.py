"""The fixtures that cases take. Imports that pull in torch wait until a case runs, so a run can stop at once."""

from __future__ import annotations

import fcntl
import sys
from collections.abc import Iterator
from contextlib import closing
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from tqconf.child import Child
from tqconf.plugin.reporting import report_folder
from tqconf.plugin.state import RUN, Run
from tqconf.serving.settings import ServerSettings
from tqconf.subjects import load_subject
from tqconf.target import Target

if TYPE_CHECKING:
    from tqconf.drivers.lab import Lab
    from tqconf.subjects.api import Servers, Subject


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


@pytest.fixture(scope="session")
def child(run: Run) -> Iterator[Child]:
    with closing(Child(run.target)) as process:
        run.findings.subject = run.findings.subject or process.call(methodcaller("describe"))
        yield process


@pytest.fixture
def lab(run: Run, subject: Subject, seed: int) -> Iterator[Lab]:
    from tqconf.drivers.lab import Lab

    if run.context_lost:
        pytest.skip("an earlier case killed this process's CUDA context")
    lab = Lab(subject, run.target, seed)
    yield lab
    run.context_lost = not lab.clean_up()


@pytest.fixture(scope="package")
def servers(
    request: pytest.FixtureRequest, subject: Subject, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Servers]:
    """Knows from the selected cases' `preset` and `speculation` which servers will be asked for."""
    from tqconf.serving.canary import write_canary

    wanted: list[ServerSettings] = []
    for item in request.session.items:
        if isinstance(item, pytest.Function) and "servers" in item.fixturenames:
            settings = ServerSettings(item.callspec.params.get("preset"), item.callspec.params.get("speculation"))  # type: ignore[arg-type]
            wanted += [settings, settings.control]
    capture = request.config.pluginmanager.getplugin("capturemanager")

    def progress(line: str) -> None:
        with capture.global_and_fixture_disabled():
            print(f"\ntqconf: {line}", end="", file=sys.stderr, flush=True)

    model = write_canary(tmp_path_factory.mktemp("canary"))
    folder = report_folder(request.config)
    logs = folder / "logs" if folder else tmp_path_factory.mktemp("logs")
    with subject.servers(model, list(dict.fromkeys(wanted)), logs, progress) as pool:
        yield pool


@pytest.fixture(autouse=True)
def _turn_on_the_card(
    request: pytest.FixtureRequest, target: Target, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[None]:
    """Under xdist, a case that measures speed has the card to itself."""
    if target.card is None or not hasattr(request.config, "workerinput"):
        yield
        return
    with Path(tmp_path_factory.getbasetemp().parent, "card.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("throughput") else fcntl.LOCK_SH)
        yield
