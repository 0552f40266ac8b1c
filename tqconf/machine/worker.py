"""A second Python process to call functions in."""

import multiprocessing
import pickle
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from tqconf.outcomes.errors import HarnessError, describe
from tqconf.outcomes.watchdog import Death, end_with_parent

T = TypeVar("T")


class WorkerDied(Exception):
    def __init__(self, death: Death) -> None:
        self.death = death


def _outcome(function: Callable[..., T], args: tuple[Any, ...]) -> tuple[T | None, Exception | None]:
    try:
        return function(*args), None
    except Exception as error:
        return None, error


def _answer_to(request: bytes) -> bytes:
    """Return a call's outcome. If pickle's own errors ended the process, the called code would get the blame."""
    try:
        function, args = pickle.loads(request)
        return pickle.dumps(_outcome(function, args))
    except Exception as error:
        return pickle.dumps((None, HarnessError(f"cannot pass a call between two processes: {describe(error)}")))


def _answer_calls(connection: Connection) -> None:
    end_with_parent()
    with suppress(EOFError):
        while True:
            connection.send_bytes(_answer_to(connection.recv_bytes()))


class WorkerProcess:
    """A process that starts when it is needed, and again after it has died."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call an importable function in the process. Its arguments and its result must be picklable."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_answer_calls, args=(theirs,))
            self._process.start()
            theirs.close()
        result: T
        try:
            self._connection.send((function, args))
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            death = Death(self._process.exitcode)
            self._process = None
            raise WorkerDied(death) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        if self._process is not None:
            self._connection.close()
            self._process.join(5)
            self._process.kill()
            self._process = None
