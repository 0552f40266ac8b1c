"""Leave a record of how this process ends, for the process that started it.

A segmentation fault or a hang in native code gives Python no chance to report anything. So the record is kept up to
date in files, and faulthandler, which needs no interpreter, adds the stack.
"""

import ctypes
import faulthandler
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PR_SET_PDEATHSIG = 1
SHOWN_FRAMES = 4


@dataclass
class _Record:
    state: int  # the descriptor of a file that holds the process id, after one byte for `inside_subject`
    stack: int
    load_seconds: float
    depth: int = 0


_record: _Record | None = None


def end_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even if it hangs in native code by then."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def keep_record(path: Path, load_seconds: float) -> None:
    """Start this process's record. Until then, the other functions here do nothing."""
    global _record
    end_with_parent()
    path.write_text(f"-{os.getpid()}")
    _record = _Record(os.open(path, os.O_WRONLY), os.open(f"{path}.stack", os.O_WRONLY | os.O_CREAT), load_seconds)
    faulthandler.enable(_record.stack, all_threads=False)


@contextmanager
def inside_subject() -> Iterator[None]:
    """Record that the subject's code is running, so that it gets the blame if the process ends meanwhile."""
    _move(+1)
    try:
        yield
    finally:
        _move(-1)


def _move(step: int) -> None:
    if _record:
        _record.depth += step
        os.pwrite(_record.state, b"+" if _record.depth else b"-", 0)


@contextmanager
def deadline(seconds: float | None = None) -> Iterator[None]:
    """End the process if the code inside takes longer than this, or by default longer than loading a subject may."""
    if _record:
        faulthandler.dump_traceback_later(min(seconds or _record.load_seconds, 10**8), exit=True, file=_record.stack)
    try:
        yield
    finally:
        if _record:
            faulthandler.cancel_dump_traceback_later()


@dataclass(frozen=True)
class Death:
    """How a process ended."""

    status: int | None  # negative for a signal; None if it is not known
    inside_subject: bool = True
    timed_out: bool = False
    frames: tuple[str, ...] = ()  # the innermost first

    @classmethod
    def read(cls, path: Path) -> "Death":
        """Read the record of a child process that has ended."""
        if not path.exists():
            return cls(None, inside_subject=False)
        state = path.read_text()
        status = None
        with suppress(psutil.Error):
            status = psutil.Process(int(state[1:])).wait(10)
        dump = Path(f"{path}.stack").read_text(errors="replace")
        main_thread = dump.rpartition("(most recent call first):")[2]
        found = re.findall(r'File "(.*)", line (\d+) in (.*)', main_thread)
        frames = tuple(f"{Path(file).name}:{line} in {function}" for file, line, function in found)
        return cls(status, state[0] == "+", dump.startswith("Timeout"), frames)

    @property
    def signature(self) -> str:
        """The name of the signal, or else the exit status."""
        return signal.Signals(-self.status).name if self.status and self.status < 0 else f"exit {self.status}"

    def __str__(self) -> str:
        if self.timed_out:
            how = "did not return within the time limit"
        elif self.status is not None and self.status < 0:
            how = f"was ended by {signal.Signals(-self.status).name}"
        else:
            how = f"exited with status {self.status}"
        return how + (f" (at {', from '.join(self.frames[:SHOWN_FRAMES])})" if self.frames else "")
