"""Servers are slow to boot, so cases share them, and as many as fit boot side by side."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tqconf.outcomes import HarnessError, Violation
from tqconf.recipes.recipe import Recipe
from tqconf.serving.client import Client
from tqconf.serving.launching import Launcher
from tqconf.serving.process import HOST, ServerProcess, free_port
from tqconf.serving.setups import Setup
from tqconf.serving.transport import Transport

DEFAULT_SECONDS = 300  # of silence after a request; a first one can spend minutes compiling kernels
BOOT_FACTOR = 3  # times that
PROGRESS_SECONDS = 20


class DoesNotBoot(HarnessError):
    """Without TurboQuant, so through no fault of it."""


def _recipe(setup: Setup) -> Recipe:
    assert isinstance(setup.source, Recipe)
    return setup.source


class ServerPool:
    def __init__(
        self, launcher: Launcher, wanted: Sequence[Setup], logs: Path, seconds: float, progress: Callable[[str], None]
    ) -> None:
        """`wanted` lists the servers that will be asked for, in that order."""
        self._launcher, self._logs, self._seconds, self._progress = launcher, logs, seconds, progress
        self._upcoming = list(dict.fromkeys(map(_recipe, wanted)))
        self.capacity = min(map(launcher.capacity, self._upcoming))
        self.together = self.capacity > 1
        self._running: dict[Recipe, tuple[ServerProcess, Client]] = {}  # the least recently used first
        self._boot_failures: dict[Recipe, tuple[str, str | None]] = {}
        self._serving: set[Recipe] = set()
        self._boots = 0

    def get(self, setup: Setup) -> Client:
        """A server that does not boot is the build's fault only if its control does."""
        recipe = _recipe(setup)
        if recipe in self._serving and not self._running[recipe][1].healthy():
            self._stop(recipe)  # an earlier case killed it, or left it hanging
        if recipe not in self._serving and recipe not in self._boot_failures:
            self._boot(recipe)
        if recipe in self._boot_failures:
            cause, fault = self._boot_failures[recipe]
            if setup.control is None:
                raise DoesNotBoot(f"the server does not boot even without TurboQuant: {cause}")
            self.get(setup.control)
            raise Violation("crash", f"the server does not boot: {cause}", fault=fault)
        self._running[recipe] = self._running.pop(recipe)
        return self._running[recipe][1]

    def describe(self, setup: Setup) -> dict[str, str]:
        return self._running[_recipe(setup)][1].describe() if _recipe(setup) in self._serving else {}

    def memory(self, setup: Setup) -> int | None:
        return self._running[_recipe(setup)][0].memory()

    def close(self) -> None:
        for process, _ in self._running.values():
            process.stop(wait=False)
        for recipe in list(self._running):
            self._stop(recipe)

    def _boot(self, recipe: Recipe) -> None:
        if recipe not in self._running:
            if len(self._running) >= self.capacity:
                self._stop(next(iter(self._running)))
            self._start(recipe)
        while self._launcher.boots_side_by_side and self._upcoming and len(self._running) < self.capacity:
            self._start(self._upcoming[0])
        for booting in [other for other in self._running if other not in self._serving]:
            self._wait(booting)  # for all of them, so that no case is timed beside a boot

    def _start(self, recipe: Recipe) -> None:
        self._upcoming = [other for other in self._upcoming if other != recipe]
        self._boots += 1
        port, log = free_port(), self._logs / f"{self._boots}-{recipe.name}.log"
        process = ServerProcess(self._launcher.command(recipe, port), log)
        transport = Transport(f"http://{HOST}:{port}", self._seconds, explain=process.root_cause)
        self._running[recipe] = process, Client(transport, chat_only=recipe.CHAT_ONLY)
        self._progress(f"starting server {recipe.name}; its log is {log}")

    def _wait(self, recipe: Recipe) -> None:
        process, client = self._running[recipe]
        next_word, deadline = process.age + PROGRESS_SECONDS, BOOT_FACTOR * self._seconds
        while not client.healthy():
            if not process.alive or process.age > deadline:
                late = f"not ready after {deadline:g} s; " if process.alive else ""
                self._stop(recipe)
                cause, fault = process.root_cause()
                self._boot_failures[recipe] = late + cause, fault
                return
            if process.age > next_word:
                next_word += PROGRESS_SECONDS
                self._progress(f"{recipe.name} is booting ({process.age:.0f} s): {process.last_line}")
            time.sleep(0.2)
        self._serving.add(recipe)
        self._progress(f"{recipe.name} is ready after {process.age:.0f} s")

    def _stop(self, recipe: Recipe) -> None:
        self._serving.discard(recipe)
        self._running.pop(recipe)[0].stop()
