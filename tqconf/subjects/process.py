"""A second process with the same subject, for work that needs Triton's compiler or changes the process for good."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tqconf.machine.worker import WorkerDied, WorkerProcess
from tqconf.outcomes.blame import blame_for_death, subject_code
from tqconf.outcomes.watchdog import inside_subject
from tqconf.spec.target import Target
from tqconf.subjects import load_subject

T = TypeVar("T")


def _call(target: Target, function: Callable[..., T], *args: Any) -> T:
    subject = load_subject(target, compile_only=True)
    with subject_code():
        return function(subject, *args)


class SubjectProcess(WorkerProcess):
    """A process that never touches a GPU. Its tensors are on the CPU, and its kernels are compiled but not run."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = replace(target, gpu=None)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(subject, *args)`, computed in the process."""
        try:
            with inside_subject():
                result: T = super().call(_call, self._target, function, *args)
        except WorkerDied as died:
            raise blame_for_death(died.death) from None
        return result
