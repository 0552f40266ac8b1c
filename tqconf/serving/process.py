"""One server process and its log."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from tqconf.cards import memory_by_process
from tqconf.diagnosis import diagnose
from tqconf.outcomes import HarnessError
from tqconf.report.secrets import scrub
from tqconf.serving import guard

HOST = "127.0.0.1"
_LOG_PREFIX = re.compile(r"^.*?\[[\w./]+:\d+\] ")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    environment: Mapping[str, str]
    cleanup: Sequence[str] = ()  # run once the process tree has ended
    spare_bytes: int = 0  # of the machine's memory, below which the server is stopped


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class ServerProcess:
    def __init__(self, command: Command, log: Path) -> None:
        self.log, self.last_line, self._started = log, "", time.monotonic()
        log.parent.mkdir(parents=True, exist_ok=True)
        self._guard = subprocess.Popen(
            [sys.executable, guard.__file__, str(command.spare_bytes), json.dumps(command.cleanup), *command.words],
            env=command.environment,
            cwd=log.parent,  # away from a checkout of vLLM, which `python -m` would import
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._copier = threading.Thread(target=self._copy_log, args=(log.open("w", 1, "utf-8"),), daemon=True)
        self._copier.start()

    def _copy_log(self, file: IO[str]) -> None:
        """Logs get attached to bug reports, and servers print their flags."""
        assert self._guard.stdout
        with file, self._guard.stdout as output:
            for raw in output:
                file.write(line := scrub(raw.decode(errors="replace")))
                self.last_line = _LOG_PREFIX.sub("", line).strip()[:100] or self.last_line

    @property
    def alive(self) -> bool:
        return self._guard.poll() is None

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    def memory(self) -> int:
        """Bytes that the tree holds, on the host and on the card."""
        on_card, total = memory_by_process(), 0
        with suppress(psutil.Error):
            for process in psutil.Process(self._guard.pid).children(recursive=True):
                total += process.memory_info().rss + on_card.get(process.pid, 0)
        return total

    def stop(self, *, wait: bool = True) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        if wait:
            self._guard.wait()
            self._copier.join(5)

    def root_cause(self) -> tuple[str, str | None]:
        """What the log gives as the cause of a failure, and the known fault if it is one."""
        self._copier.join(2)  # a dying server is still writing
        if self._guard.poll() == guard.LOW_MEMORY:
            raise HarnessError("the server was stopped because the machine's available memory ran low")
        with self.log.open("rb") as file:
            found = diagnose(file)
        if found.cause:
            return f"{found.cause.text} (log: {self.log})", found.cause.fault.slug
        cause = found.failure.lines[-1] if found.failure else f"its last words were {self.last_line!r}"
        return f"{cause} (log: {self.log})", None
