"""One server process and its log."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

HOST = "127.0.0.1"
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): .*")
_LOG_PREFIX = re.compile(r"^.*?\[[\w./]+:\d+\] ")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class ServerProcess:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.log, self._started = log, time.monotonic()
        log.parent.mkdir(parents=True, exist_ok=True)
        # With this search path, and away from the current folder, `import vllm` finds there what it finds here.
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        with log.open("wb") as output:
            self._guard = subprocess.Popen(
                [sys.executable, "-m", "tqconf.serving.guard", *command],
                env={**environment, "PYTHONPATH": search_path},
                cwd=log.parent,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._guard.poll() is None

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    def stop(self) -> None:
        self._guard.communicate()  # closes the pipe, and waits for the guard to end the tree

    def _lines(self) -> list[str]:
        return [line for line in self.log.read_text(errors="replace").splitlines() if line.strip()]

    def last_line(self) -> str:
        return _LOG_PREFIX.sub("", "".join(self._lines()[-1:]))[:100]

    def root_cause(self) -> str:
        """The first exception in the log that is not a warning. Later ones are its echoes in other processes."""
        found = (_EXCEPTION.search(line) for line in self._lines() if not re.search(r"\b(WARNING|INFO|DEBUG)\b", line))
        cause = next((match[0][:400] for match in found if match), f"its last words were {self.last_line()!r}")
        return f"{cause} (log: {self.log})"
