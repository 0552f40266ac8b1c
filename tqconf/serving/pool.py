"""Servers are slow to boot, so cases share them, and as many as fit boot side by side."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqconf.outcomes import HarnessError, Violation
from tqconf.serving.client import Client
from tqconf.serving.process import HOST, ServerProcess, free_port
from tqconf.serving.settings import ServerSettings

BOOT_SECONDS = 900
PROGRESS_SECONDS = 20


@dataclass(frozen=True)
class Launcher:
    command: Callable[[ServerSettings, int], list[str]]  # for these settings and this port
    environment: Mapping[str, str]
    capacity: int  # how many servers the card holds; at least two, for a server and its control
    boot_ahead: bool


class ServerPool:
    def __init__(
        self, launcher: Launcher, wanted: Sequence[ServerSettings], logs: Path, progress: Callable[[str], None]
    ) -> None:
        self._launcher, self._upcoming, self._logs, self._progress = launcher, list(wanted), logs, progress
        self._running: dict[ServerSettings, tuple[ServerProcess, Client]] = {}  # the least recently used first
        self._boot_failures: dict[ServerSettings, str] = {}
        self._serving: set[ServerSettings] = set()
        self._boots = 0

    def get(self, settings: ServerSettings) -> Client:
        """A server that does not boot is the build's fault only if its control does."""
        if settings in self._serving and not self._running[settings][1].healthy():
            self._stop(settings)  # an earlier case killed it
        if settings not in self._serving and settings not in self._boot_failures:
            self._boot(settings)
        if failure := self._boot_failures.get(settings):
            if settings == settings.control:
                raise HarnessError(f"the server does not boot even without TurboQuant: {failure}")
            self.get(settings.control)
            raise Violation("crash", f"the server does not boot: {failure}")
        self._running[settings] = self._running.pop(settings)
        return self._running[settings][1]

    def close(self) -> None:
        for settings in list(self._running):
            self._stop(settings)

    def _boot(self, settings: ServerSettings) -> None:
        if settings not in self._running:
            if len(self._running) >= self._launcher.capacity:
                self._stop(next(iter(self._running)))
            self._start(settings)
        while self._launcher.boot_ahead and self._upcoming and len(self._running) < self._launcher.capacity:
            self._start(self._upcoming[0])
        for booting in [other for other in self._running if other not in self._serving]:
            self._wait(booting)  # for all of them, so that no case is timed beside a boot

    def _start(self, settings: ServerSettings) -> None:
        self._upcoming = [other for other in self._upcoming if other != settings]
        self._boots += 1
        port, log = free_port(), self._logs / f"{self._boots}-{settings.name}.log"
        process = ServerProcess(self._launcher.command(settings, port), self._launcher.environment, log)
        self._running[settings] = process, Client(f"http://{HOST}:{port}", process.root_cause)
        self._progress(f"starting server {settings.name}; its log is {log}")

    def _wait(self, settings: ServerSettings) -> None:
        process, client = self._running[settings]
        next_word = process.age + PROGRESS_SECONDS
        while not client.healthy():
            if not process.alive or process.age > BOOT_SECONDS:
                late = f"not ready after {BOOT_SECONDS} s; " if process.alive else ""
                self._boot_failures[settings] = late + process.root_cause()
                self._stop(settings)
                return
            if process.age > next_word:
                next_word += PROGRESS_SECONDS
                self._progress(f"{settings.name} is booting ({process.age:.0f} s): {process.last_line()}")
            time.sleep(0.2)
        self._serving.add(settings)
        self._progress(f"{settings.name} is ready after {process.age:.0f} s")

    def _stop(self, settings: ServerSettings) -> None:
        self._serving.discard(settings)
        self._running.pop(settings)[0].stop()
