"""What goes wrong between the two processes is the suite's fault, and never ends the worker."""

import os
import sys
import types
from contextlib import closing

import pytest

from tqconf.machine.worker import WorkerProcess
from tqconf.outcomes.errors import HarnessError


@pytest.fixture
def worker():
    with closing(WorkerProcess()) as process:
        yield process


def test_argument_whose_class_the_worker_cannot_import(worker, monkeypatch):
    """A case's own module is such a one, unless the suite runs from a checkout."""
    module = types.ModuleType("only_in_this_process")
    module.Flag = type("Flag", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    first = worker.call(os.getpid)

    with pytest.raises(HarnessError, match="only_in_this_process"):
        worker.call(repr, module.Flag())

    assert worker.call(os.getpid) == first


@pytest.mark.parametrize("program", ["lambda: 0", "exec('raise ValueError(lambda: 0)')"], ids=["result", "exception"])
def test_answer_that_cannot_be_pickled(worker, program):
    with pytest.raises(HarnessError, match="pickle"):
        worker.call(eval, program)
