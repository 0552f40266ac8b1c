"""A second process with the same subject, for work that needs Triton's compiler or a process of its own."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import Any, TypeVar

from tqconf.outcomes import HarnessError, subject_code
from tqconf.subjects import load_subject
from tqconf.target import Target

T = TypeVar("T")


def _exit_with_parent() -> None:
    def watch(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


def _call(target: Target, function: Callable[..., T], *args: Any) -> T:
    subject = load_subject(target, compile_only=True)
    with subject_code():
        return function(subject, *args)


class Worker:
    """A process that starts when it is needed, and again after it has died."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """The function must be importable, and its arguments and result picklable."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent)
        try:
            return self._pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


class Child:
    """It never touches a GPU: its tensors are on the CPU, and its kernels are compiled for the target but not run."""

    def __init__(self, target: Target) -> None:
        self._target, self._worker = replace(target, card=None), Worker()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(subject, *args)` over there."""
        try:
            result: T = self._worker.call(_call, self._target, function, *args)
        except BrokenProcessPool as error:
            raise HarnessError("the child process died") from error
        return result

    def close(self) -> None:
        self._worker.close()
