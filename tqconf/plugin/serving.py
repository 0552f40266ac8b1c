"""Run the served cases on the servers that the suite starts, and stop those after the last such case."""

import inspect
import sys
from collections.abc import Generator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.plugin.markers import server_of
from tqconf.plugin.ordering import is_timed, other_processes, servers_wanted
from tqconf.plugin.state import Run
from tqconf.servers.booting import TimeLimits
from tqconf.servers.launcher import Launcher
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.turns import PausableCase, TurnTakingPool


class Serving:
    NAME = "tqconf-serving"  # among pytest's plugins

    def __init__(self, session: pytest.Session, run: Run, logs: Path) -> None:
        self._config = config = session.config
        self._run = run
        self._items = session.items
        self._cases: dict[pytest.Item, PausableCase] = {}
        gpu = run.target.gpu
        processes = getattr(config, "workerinput", {}).get("workercount", 1)
        wanted = servers_wanted(self._items)
        self.pool = TurnTakingPool(
            Launcher(gpu),
            MemoryBudget.now(gpu, other_processes(run, processes), {spec.recipe for spec in wanted}),
            wanted,
            logs,
            TimeLimits(config.option.tq_timeout, config.option.tq_boot_timeout),
            self._say,
            among_others=run.side_by_side,
        )

    def _say(self, line: str) -> None:
        capture = self._config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\ntqconf: {line}", end="", file=sys.stderr, flush=True)

    def _sharing_turns(self, item: pytest.Item) -> list[pytest.Item]:
        """Return this case and the later ones of its server, if they take turns with other servers."""
        spec = server_of(item)
        if spec is None or not self.pool.takes_turns(spec):
            return []
        return [later for later in self._items[self._items.index(item) :] if server_of(later) == spec]

    def may_time_during(self, item: pytest.Item) -> bool:
        """Tell whether a timed case may run while this one is paused."""
        return any(map(is_timed, self._sharing_turns(item)))

    def _call(self, item: Any) -> None:
        """Call a case, for which pytest may not have set up any fixture yet."""
        served = ServerUnderTest(self.pool, item.callspec.params["served"])
        fixtures = {"served": served, "run": self._run, "seed": self._config.option.tq_seed, "case_id": item.nodeid}
        arguments = item.callspec.params | fixtures
        with served.staying_alive():
            item.function(**{name: arguments[name] for name in inspect.signature(item.function).parameters})

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if not (items := self._sharing_turns(pyfuncitem)):
            return None
        for item in items:
            self._cases.setdefault(item, PausableCase(item.name, partial(self._call, item)))
        case, *later = (self._cases[item] for item in items)
        self.pool.finish(case, later)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        """Give the servers' memory back for the cases that follow."""
        yield
        if server_of(item) and not (nextitem and server_of(nextitem)):
            with closing(self.pool):
                self.pool.assert_none_died()
