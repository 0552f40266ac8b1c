"""The fixtures that cases take. Imports that pull in torch wait until a case runs, so a run can stop at once."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING

import pytest

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpus import lock_gpu
from tqconf.outcomes.watchdog import deadline
from tqconf.plugin.markers import child_process_of, is_timed, presets_of, server_of
from tqconf.plugin.options import path_option
from tqconf.plugin.progress import say
from tqconf.plugin.serving import Serving
from tqconf.plugin.state import RUN, Run
from tqconf.report.model import SAVED_TRAFFIC
from tqconf.servers.engines.base import Recipe
from tqconf.servers.placement import gpus_of
from tqconf.servers.pool import ServerPool
from tqconf.servers.remote import RemoteServers
from tqconf.servers.server_spec import ServerSource
from tqconf.spec.needs import Need
from tqconf.subjects import load_subject, needs_met_by
from tqconf.subjects.process import SubjectProcess
from tqconf.traffic.findings import Aspect
from tqconf.traffic.judge import Traffic

if TYPE_CHECKING:
    from tqconf.attention.drivers import Drivers


@pytest.fixture(scope="session")
def run(pytestconfig: pytest.Config) -> Run:
    return pytestconfig.stash[RUN]


@pytest.fixture(scope="session")
def seed(pytestconfig: pytest.Config) -> int:
    return int(pytestconfig.getoption("tq_seed"))


@pytest.fixture
def case_id(request: pytest.FixtureRequest) -> str:
    return str(request.node.nodeid)


def _child_process(run: Run) -> Iterator[SubjectProcess]:
    with closing(SubjectProcess(run.target)) as process:
        with deadline():
            run.subject = process.call(methodcaller("describe"))
        yield process


@pytest.fixture(scope="session")
def subject_process(run: Run) -> Iterator[SubjectProcess]:
    """Start the subject in a second process, for the cases that plan a cache or run a scheduler."""
    yield from _child_process(run)


@pytest.fixture(scope="session")
def compiler_process(run: Run) -> Iterator[SubjectProcess]:
    """Start another such process for the cases that compile kernels, so that they can run beside those."""
    yield from _child_process(run)


def pytest_runtest_teardown(item: pytest.Function, nextitem: pytest.Item | None) -> None:
    """Stop a child process after the last of its cases, to give its memory back."""
    name = child_process_of(item)
    if name and nextitem and child_process_of(nextitem) != name and (process := item.funcargs.get(name)):
        assert isinstance(process, SubjectProcess)
        process.close()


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
        pytest.skip("an earlier case killed this process's CUDA context: run this case alone")
    drivers = Drivers(subject, run.target, seed, presets)
    yield drivers
    run.context_lost = not drivers.clean_up()


@pytest.fixture(scope="session")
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
        logs = (path_option(config, "tq_report") or tmp_path_factory.getbasetemp()) / "logs"
        serving = Serving(request.session, run, logs)
        config.pluginmanager.register(serving, Serving.NAME)
        with closing(serving):
            yield serving.pool


@pytest.fixture(scope="session")
def _subject_described(run: Run) -> None:
    with closing(SubjectProcess(run.target)) as process, deadline():  # which makes no CUDA context
        run.subject = process.call(methodcaller("describe"))


@pytest.fixture
def served(request: pytest.FixtureRequest, run: Run, servers: ServerSource) -> Iterator[ServerUnderTest]:
    if isinstance(servers, ServerPool) and run.target.kind.adapter and not run.subject:
        from tqconf.subjects.vllm.plugins import foreign_plugins

        if not foreign_plugins():  # which may rewrite the build's files while the subject is loaded
            servers.begin_with(request.param)
        request.getfixturevalue("_subject_described")
    if run.settled:
        run.settled.wait_for_the_plan(request.node, request.config.option.tq_timeout)
    if serving := request.config.pluginmanager.get_plugin(Serving.NAME):
        serving.record_control(request.node)
    yield ServerUnderTest(servers, request.param)
    run.subject = run.subject or servers.describe(request.param)


@pytest.fixture(scope="session")
def traffic(request: pytest.FixtureRequest, run: Run, seed: int, tmp_path_factory: pytest.TempPathFactory) -> Traffic:
    pytestconfig = request.config
    parameters = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    folder = (path_option(pytestconfig, "tq_report") or tmp_path_factory.getbasetemp()) / SAVED_TRAFFIC
    seconds = 60 * pytestconfig.option.tq_traffic
    return Traffic(
        seed,
        folder,
        run.target.gpu is not None,
        seconds,
        path_option(pytestconfig, "tq_replay"),
        {value for each in parameters for value in each.values() if isinstance(value, Aspect)},
        partial(say, pytestconfig),
    )


@pytest.fixture(autouse=True)
def _gpu_lock(request: pytest.FixtureRequest, run: Run) -> Iterator[None]:
    """Keep other processes off the GPU during a timed case, and while a control is recorded, which times it too."""
    spec = server_of(request.node)
    gpus = gpus_of(spec.source, run.target.gpu) if spec and isinstance(spec.source, Recipe) else []
    serving = request.config.pluginmanager.get_plugin(Serving.NAME)
    times = is_timed(request.node) or bool(serving and serving.displaced_by_control(request.node))
    if times and serving:
        serving.finish_boots()
    with lock_gpu(run.target.gpu, *gpus, exclusive=times):
        yield
