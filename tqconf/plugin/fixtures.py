"""The fixtures that cases take. Imports that pull in torch wait until a case runs, so a run can stop at once."""

import sys
from collections.abc import Iterator
from contextlib import closing, nullcontext
from operator import methodcaller
from typing import TYPE_CHECKING

import pytest

from tqconf.core.gpus import lock_gpu
from tqconf.core.watchdog import deadline
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.plugin.markers import needs_of, presets_of, server_of
from tqconf.plugin.options import path_option
from tqconf.plugin.state import RUN, Run
from tqconf.servers.engines.base import Recipe
from tqconf.servers.launcher import Launcher
from tqconf.servers.placement import gpus_of
from tqconf.servers.pool import ServerPool
from tqconf.servers.remote import RemoteServers
from tqconf.servers.server_spec import ServerSource
from tqconf.spec.needs import Need
from tqconf.subjects import load_subject, needs_met_by
from tqconf.subjects.process import SubjectProcess

if TYPE_CHECKING:
    from tqconf.attention.drivers import Drivers


@pytest.fixture(scope="session")
def run(pytestconfig: pytest.Config) -> Run:
    return pytestconfig.stash[RUN]


@pytest.fixture(scope="session")
def seed(pytestconfig: pytest.Config) -> int:
    return int(pytestconfig.getoption("tq_seed"))


@pytest.fixture(scope="module")
def subject_process(run: Run) -> Iterator[SubjectProcess]:
    """Start the subject in a second process. Each file gets its own, since planning leaves one unfit for compiling."""
    with closing(SubjectProcess(run.target)) as process:
        with deadline():
            run.subject = process.call(methodcaller("describe"))
        yield process


@pytest.fixture
def preset(request: pytest.FixtureRequest) -> str:
    return presets_of(request.node)[0]


@pytest.fixture
def presets(request: pytest.FixtureRequest, preset: str) -> tuple[str, ...]:
    return presets_of(request.node)


@pytest.fixture
def drivers(run: Run, seed: int, presets: tuple[str, ...]) -> Iterator["Drivers"]:
    subject = load_subject(run.target)
    from tqconf.attention.drivers import Drivers

    run.subject = run.subject or subject.describe()
    if run.context_lost:
        pytest.skip("an earlier case killed this process's CUDA context")
    drivers = Drivers(subject, run.target, seed, presets)
    yield drivers
    run.context_lost = not drivers.clean_up()


@pytest.fixture(scope="package")
def servers(
    request: pytest.FixtureRequest, run: Run, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[ServerSource]:
    config = request.config
    if Need.HTTP_SERVER not in needs_met_by(run.target):
        load_subject(run.target)
        from tqconf.e2e.reference_server import ReferenceServers

        yield ReferenceServers(run.target.device)
    elif config.option.tq_server:
        yield RemoteServers(config.option.tq_timeout)
    else:
        if run.target.kind.adapter and not run.subject:
            with closing(SubjectProcess(run.target)) as process, deadline():  # which makes no CUDA context
                run.subject = process.call(methodcaller("describe"))

        def say(line: str) -> None:
            capture = config.pluginmanager.getplugin("capturemanager")
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                print(f"\ntqconf: {line}", end="", file=sys.stderr, flush=True)

        wanted = []
        for item in request.session.items:
            if spec := server_of(item):
                compares = Need.CONTROL in needs_of(item) or item.get_closest_marker("throughput")
                wanted += [spec, spec.control] if spec.control and compares else [spec]
        logs = (path_option(config, "tq_report") or tmp_path_factory.getbasetemp()) / "logs"
        seconds = config.option.tq_timeout
        pool = ServerPool(Launcher(run.target.gpu), wanted, logs, seconds, say, among_others=run.side_by_side)
        with closing(pool):
            yield pool
            pool.assert_none_died()


@pytest.fixture
def served(request: pytest.FixtureRequest, run: Run, servers: ServerSource) -> Iterator[ServerUnderTest]:
    if request.param.name in (run.wrong_servers or ()):
        pytest.skip("an earlier case has shown this server to be wrong")
    yield ServerUnderTest(servers, request.param)
    run.subject = run.subject or servers.describe(request.param)


@pytest.fixture(autouse=True)
def _gpu_lock(request: pytest.FixtureRequest, run: Run) -> Iterator[None]:
    spec = server_of(request.node)
    gpus = gpus_of(spec.source, run.target.gpu) if spec and isinstance(spec.source, Recipe) else []
    with lock_gpu(run.target.gpu, *gpus, exclusive=request.node.get_closest_marker("throughput") is not None):
        yield
