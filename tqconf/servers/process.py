"""One server process and its log."""

import io
import json
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from tqconf.diagnosis import diagnose
from tqconf.diagnosis.machine import machine_fault_in_log
from tqconf.machine import host_memory
from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.machine.gpus import memory_by_process
from tqconf.outcomes.errors import HarnessError
from tqconf.servers import guard
from tqconf.spec.catalog import ANY_ENGINE
from tqconf.text.output import redacted

_LOG_PREFIX = re.compile(r"^.*?\[[\w./]+:\d+\] ")
_LISTENS = re.compile(r"(?:(?:listening|running|server(?: \d+)?) on http://|ready to accept requests ).*?:(\d+)")
_ENDED_FROM_OUTSIDE = re.compile(r"the server was ended by SIG(TERM|HUP|INT|XCPU)")
_OUR_OWN_ERROR = re.compile(rf"{HarnessError.__module__}\.HarnessError: (.*)")  # in the symbolic server
_OF_THE_LAUNCHER = re.compile(r"(docker|podman|sudo): ")  # these do not always exit with a status of their own


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str | None] = field(default_factory=dict)  # on top of the user's; None unsets one
    cleanup: Sequence[str] = ()  # run before the process tree is ended, and again after
    reads: Path | None = None  # a folder of ours, which a container has to be given
    spare_bytes: int = 0  # of the machine's memory, below which the server is stopped


@dataclass
class WorkDone:
    """What a server's processes have done so far."""

    lines: int = 0  # of output
    cpu_seconds: float = 0
    moved_bytes: int = 0  # read or written, anywhere
    stored_bytes: int = 0  # written to a disk


class ServerProcess:
    def __init__(self, command: Command, log: Path) -> None:
        self.log = log
        self.last_line = ""
        self.announced_ports: set[int] = set()  # on which the server has said that it listens
        self.log_problem: str | None = None  # why the log is incomplete
        self._tail: deque[str] = deque(maxlen=4)
        self._lines = 0
        self._stopped_by_guard = False
        self._earlier_oom_kills = host_memory.oom_kills()
        self._started = time.monotonic()
        variables = {**USER_ENVIRONMENT, **command.variables}
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("w", 1, "utf-8")
        self._guard = subprocess.Popen(
            [sys.executable, guard.__file__, str(command.spare_bytes), json.dumps(command.cleanup), *command.words],
            env={name: value for name, value in variables.items() if value is not None},
            cwd=log.parent,  # away from a checkout of vLLM, which `python -m` would import
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._copier = threading.Thread(target=self._copy_log, args=(file,), daemon=True)
        self._copier.start()

    def _copy_log(self, file: IO[str]) -> None:
        """Write the server's output to its log without secrets: servers print their flags, and logs get attached."""
        assert self._guard.stdout
        with io.TextIOWrapper(self._guard.stdout, "utf-8", "replace") as output:  # a progress bar's \r ends a line
            for line in map(redacted, output):
                self._note(line)
                try:
                    if not self.log_problem:
                        file.write(line)
                except OSError as error:  # go on reading, or the server would die of a broken pipe
                    advice = "Make room, or lift the limit that `ulimit -f` shows"
                    self.log_problem = f"cannot write the server's log {self.log}: {error.strerror}. {advice}"
        with suppress(OSError):
            file.close()

    def _note(self, line: str) -> None:
        self._lines += 1
        self._stopped_by_guard |= guard.LOW_MEMORY in line
        if listens := _LISTENS.search(line[:1000]):
            self.announced_ports.add(int(listens[1][:6]))
        if words := _LOG_PREFIX.sub("", line).strip():
            self.last_line = words[:100]
            self._tail.append(words[:400])

    @property
    def alive(self) -> bool:
        return self._guard.poll() is None

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    def _shortage(self) -> str | None:
        """Say how the machine's lack of memory ended the server, if it did."""
        if self._stopped_by_guard:
            return guard.LOW_MEMORY
        if host_memory.oom_kills() > self._earlier_oom_kills:
            return "the kernel killed a process beside or in the server, since the host or the cgroup ran out of memory"
        return None

    def _why_not_run(self) -> str | None:
        """Quote the container engine or the shell, if it is that which failed and not the server."""
        tail = list(self._tail)
        not_run = any(guard.NOT_RUN in line or _OF_THE_LAUNCHER.match(line) for line in tail[-2:])
        said = " ".join(line for line in tail if guard.NOT_RUN not in line)
        if not not_run or "symbol lookup error" in said:  # by which a running build exits with 127 too
            return None
        return f"{guard.NOT_RUN}: {said or 'it said nothing'}"

    def _tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self._guard.pid).children(recursive=True)
        return []

    def work(self) -> WorkDone:
        work = WorkDone(self._lines)
        for process in self._tree():
            with suppress(psutil.Error, AttributeError, RuntimeError, ValueError):  # not every kernel counts I/O
                work.cpu_seconds += sum(process.cpu_times()[:4])  # with the children that have ended
                counted = process.io_counters()
                work.moved_bytes += counted.read_chars + counted.write_chars + counted.read_bytes
                work.stored_bytes += counted.write_bytes
        return work

    def memory(self) -> int:
        """Return the bytes that the server's processes hold, on the host and on the GPU."""
        on_gpu = memory_by_process()
        total = 0
        for process in self._tree():
            with suppress(psutil.Error):
                total += process.memory_info().rss + on_gpu.get(process.pid, 0)
        return total

    def stop(self, *, wait: bool = True) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        if wait:
            self._guard.wait()
            self._copier.join(5)

    def root_cause(self, engine: str | None = ANY_ENGINE) -> tuple[str, str | None, str]:
        """Return a sentence on why the server failed, the name of that engine's known fault, and the log's own error.

        Raise a HarnessError if the cause is the machine's. Ask this only of a server that has failed.
        """
        self._copier.join(2)  # a dying server is still writing
        if problem := self._shortage() or self.log_problem:
            raise HarnessError(problem)
        with self.log.open("rb") as file:
            found = diagnose(file)
        if problem := machine_fault_in_log(found) or self._why_not_run():
            raise HarnessError(f"{problem} (log: {self.log})")
        for finding in found.of_kind("fault"):
            if finding.fault.can_be_in(engine) and not finding.fault.of_the_machine:
                return f"{finding.text} (log: {self.log})", finding.fault.slug, finding.text
        if ours := _OUR_OWN_ERROR.search(self.log.read_text("utf-8", "replace")):
            raise HarnessError(f"the suite cannot emulate this build, so run it on a GPU: {ours[1]} (log: {self.log})")
        error = found.failure.lines[-1] if found.failure else ""
        cause = error or f"its last words were {self.last_line!r}"
        if ended := _ENDED_FROM_OUTSIDE.search(cause):
            raise HarnessError(f"{ended[0]} from outside, as by a scheduler or a `ulimit` (log: {self.log})")
        return f"{cause} (log: {self.log})", None, error
