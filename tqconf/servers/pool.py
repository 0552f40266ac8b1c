"""Servers are slow to boot, so cases share them, and as many as fit boot side by side."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqconf.core.blame import blame_by_control
from tqconf.core.errors import HarnessError, Violation
from tqconf.servers.client import Client
from tqconf.servers.engines.base import Recipe
from tqconf.servers.launcher import Launcher
from tqconf.servers.process import HOST, ServerProcess, free_port
from tqconf.servers.server_spec import ServerSource, ServerSpec
from tqconf.servers.transport import Transport

DEFAULT_SECONDS = 300  # of silence after a request; a first one can spend minutes compiling kernels
BOOT_FACTOR = 3  # times that
PROGRESS_SECONDS = 20
LAST_MOMENT_SECONDS = 0.5


class DoesNotBoot(HarnessError):
    """The server does not boot with an unquantized cache either, so TurboQuant is not to blame."""


@dataclass
class _Started:
    process: ServerProcess
    client: Client
    ready: bool = False


class ServerPool(ServerSource):
    def __init__(
        self,
        launcher: Launcher,
        wanted: Sequence[ServerSpec],
        logs: Path,
        seconds: float,
        say: Callable[[str], None],
        *,
        among_others: bool = False,
    ) -> None:
        """Plan for the `wanted` servers, in that order. `say` gets a line for each step of a boot.

        With `among_others`, other processes serve the other canaries, and a case waits only for the boots it needs.
        """
        self._among_others = among_others
        self._launcher = launcher
        self._logs = logs
        self._seconds = seconds
        self._say = say
        self._upcoming = list(dict.fromkeys(spec.recipe for spec in wanted))
        self._capacity = min(map(launcher.capacity, self._upcoming))
        self.together = self._capacity > 1
        self._started: dict[Recipe, _Started] = {}  # the least recently used first
        self._boot_failures: dict[Recipe, Violation] = {}
        self._boots = 0

    def get(self, spec: ServerSpec) -> Client:
        self.assert_alive(spec)
        if not self._is_up(spec.recipe):
            control_passes = spec.control is not None and self._is_up(spec.control.recipe)
            failure = self._boot_failures[spec.recipe]
            if not spec.explains_failures:
                raise failure
            raise blame_by_control(failure, control_passes=control_passes, if_shared=DoesNotBoot)
        self._started[spec.recipe] = server = self._started.pop(spec.recipe)
        server.client.transport.is_control = spec.is_control
        return server.client

    def assert_alive(self, spec: ServerSpec) -> None:
        if (server := self._started.get(spec.recipe)) and server.ready:
            server.client.assert_alive()

    def assert_none_died(self) -> None:
        """Fail if a server has died since the last case that used it. The last of them gets a moment to do so."""
        time.sleep(LAST_MOMENT_SECONDS)
        for server in self._started.values():
            if server.ready and not server.process.alive and not server.client.transport.is_control:
                server.client.assert_alive()

    def wait_for_boots(self) -> None:
        for booting in [recipe for recipe, server in self._started.items() if not server.ready]:
            self._wait(booting)

    def describe(self, spec: ServerSpec) -> dict[str, str]:
        server = self._started.get(spec.recipe)
        return server.client.describe() if server and server.ready else {}

    def memory(self, spec: ServerSpec) -> int | None:
        return self._started[spec.recipe].process.memory()

    def close(self) -> None:
        for server in self._started.values():
            server.process.stop(wait=False)
        for recipe in list(self._started):
            self._stop(recipe)

    def _is_up(self, recipe: Recipe) -> bool:
        """Boot the server if it is not up, and tell whether that worked. A boot that failed is not tried again."""
        server = self._started.get(recipe)
        if server and server.ready and server.client.transport.broken:
            self._stop(recipe)  # it has failed a case by crashing or hanging
        if recipe not in self._started and recipe not in self._boot_failures:
            if len(self._started) >= self._capacity:
                self._stop(next(iter(self._started)))
            self._start(recipe)
            ahead = [other for other in self._upcoming if other.canary == recipe.canary or not self._among_others]
            if self._launcher.boots_side_by_side:
                for other in ahead[: self._capacity - len(self._started)]:
                    self._start(other)
        if not self._among_others:
            self.wait_for_boots()
        elif recipe in self._started and not self._started[recipe].ready:
            self._wait(recipe)
        return recipe in self._started

    def _start(self, recipe: Recipe) -> None:
        self._upcoming = [other for other in self._upcoming if other != recipe]
        self._boots += 1
        port = free_port()
        process = ServerProcess(self._launcher.command(recipe, port), self._logs / f"{self._boots}-{recipe.name}.log")
        explain = partial(process.root_cause, recipe.engine.owned_by)
        transport = Transport(f"http://{HOST}:{port}", self._seconds, explain=explain)
        client = Client(transport, [recipe.engine], chat_only=not recipe.engine.has_completions)
        self._started[recipe] = _Started(process, client)
        self._say(f"starting server {recipe.name}; its log is {process.log}")

    def _wait(self, recipe: Recipe) -> None:
        server = self._started[recipe]
        process = server.process
        next_word = process.age + PROGRESS_SECONDS
        deadline = BOOT_FACTOR * self._seconds
        while not server.client.healthy():
            if not process.alive or process.age > deadline:
                late = f"not ready after {deadline:g} s; " if process.alive else ""
                self._stop(recipe)
                cause, fault = process.root_cause(recipe.engine.owned_by)
                message = f"the server does not boot: {late}{cause}"
                self._boot_failures[recipe] = Violation("crash", message, fault=fault)
                return
            if process.age > next_word:
                next_word += PROGRESS_SECONDS
                self._say(f"{recipe.name} is booting ({process.age:.0f} s): {process.last_line}")
            time.sleep(0.2)
        server.ready = True
        self._say(f"{recipe.name} is ready after {process.age:.0f} s")

    def _stop(self, recipe: Recipe) -> None:
        self._started.pop(recipe).process.stop()
