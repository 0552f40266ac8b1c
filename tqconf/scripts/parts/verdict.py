"""Print what was expected and what came, and turn that into a test's outcome and an exit code."""

import traceback
from collections.abc import Callable
from typing import NamedTuple


class FaultIsPresent(AssertionError):
    """The only exception that means the fault. Any other one, such as vLLM's own assertions, decides nothing."""


class Observation(NamedTuple):
    what: str
    expected: str
    got: str
    right: bool

    def __str__(self) -> str:
        return f"{self.what}: {'ok' if self.right else 'WRONG'}\n  expected: {self.expected}\n  got:      {self.got}"


def control(observation: Observation) -> None:
    """Check something that works with and without the fault."""
    print(f"Control. {observation}")
    if not observation.right:
        raise RuntimeError("the control is wrong, so this test cannot judge the fault")


def judge(*observations: Observation) -> None:
    print(*observations, sep="\n")
    if wrong := [str(observation) for observation in observations if not observation.right]:
        raise FaultIsPresent("\n".join(wrong))


def exit_code(test: Callable[[], None]) -> int:
    try:
        test()
    except FaultIsPresent:
        print("FAIL: the fault is present.")
        return 1
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        print(f"COULD NOT JUDGE: {error!r}")
        return 2
    print("PASS: the fault is absent.")
    return 0
