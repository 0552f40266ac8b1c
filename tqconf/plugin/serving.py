"""Give the served cases the servers that the suite starts, and stop those after the last such case."""

from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import pytest

from tqconf.e2e.control_record import UpcomingCase
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpus import lock_gpu
from tqconf.outcomes.errors import HarnessError, Refused, Violation
from tqconf.outcomes.measurements import take_notes
from tqconf.plugin.markers import parameters_of, server_of
from tqconf.plugin.ordering import other_processes, servers_wanted
from tqconf.plugin.progress import say
from tqconf.plugin.state import Run
from tqconf.servers.booting import TimeLimits
from tqconf.servers.launcher import Launcher
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.pool import ServerPool


class Serving:
    NAME = "tqconf-serving"  # among pytest's plugins

    def __init__(self, session: pytest.Session, run: Run, logs: Path) -> None:
        self._config = config = session.config
        self._run = run
        self._items = session.items
        self._lock_for_boots = ExitStack()  # so that no other process times a case beside a boot that no case waits for
        gpu = run.target.gpu
        processes = getattr(config, "workerinput", {}).get("workercount", 1)
        wanted = servers_wanted(self._items)
        if processes > 1 and run.servers_that_run_alone.intersection(wanted):
            say(config, "the servers leave no memory for the other processes of -n, so one process runs all cases")
        self.pool = ServerPool(
            Launcher(gpu),
            MemoryBudget.now(gpu, other_processes(run, processes), {spec.recipe for spec in wanted}),
            wanted,
            logs,
            TimeLimits(config.option.tq_timeout, config.option.tq_boot_timeout),
            partial(say, config),
        )

    def displaced_by_control(self, item: pytest.Item) -> ServerUnderTest | None:
        """Return this case's server, if an earlier case has left a control running in its place."""
        spec = server_of(item)
        if spec is None or self.pool.fits_with_control(spec) or not self.pool.has_booted(spec):
            return None
        served = ServerUnderTest(self.pool, spec)
        workaround = served.own_workaround()  # a speed case may have given the control this setting too
        candidates = [served, served.with_control_changed(workaround)] if workaround else [served]
        return next((one for one in candidates if one.spec.control and self.pool.is_up(one.spec.control)), None)

    def record_control(self, item: pytest.Item) -> None:
        """Before a control makes room for this case's server, ask it what this case and the later ones may ask."""
        served = self.displaced_by_control(item)
        if served is None or (control := served.find_control()) is None:
            return
        seed, gpu = self._config.option.tq_seed, self._run.target.gpu
        for later in self._items[self._items.index(item) :]:
            marker = later.get_closest_marker("asks_control")
            if marker and server_of(later) == server_of(item) and self.pool.is_up(control.spec):  # it may crash
                parameters = {name: value for name, value in parameters_of(later).items() if name != "served"}
                with suppress(Violation, Refused, HarnessError):  # a failure is on record, for the case that asks
                    marker.args[0](UpcomingCase(served, control, seed, gpu, parameters, self._run.text))
        take_notes()  # they are about the control, and not about this case

    def finish_boots(self) -> None:
        self.pool.wait_for_boots()
        self._lock_for_boots.close()

    def close(self) -> None:
        with self._lock_for_boots:
            self.pool.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        """Give a server's memory to the servers or the cases that follow. On a GPU, those boot while others serve."""
        yield
        if not server_of(item):
            return
        if not (nextitem and server_of(nextitem)):
            with closing(self):
                self.pool.assert_none_died()
        elif server_of(nextitem) != server_of(item) and self._run.target.gpu:
            self._lock_for_boots.enter_context(lock_gpu(self._run.target.gpu, exclusive=False))
            self.pool.make_way(servers_wanted(self._items[self._items.index(nextitem) :]))
        if not self.pool.is_booting:
            self._lock_for_boots.close()
