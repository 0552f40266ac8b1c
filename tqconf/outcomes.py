"""The three ways in which a case does not pass, and the rule for whose fault an exception is."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tqconf.paths import PACKAGE, SUITES


@dataclass
class Violation(AssertionError):
    """The subject broke a requirement. `symptom` names the kind of failure, which known faults are matched on."""

    symptom: str
    message: str
    measured: float | None = None
    limit: float | None = None
    fault: str | None = None  # known already, from a server's log

    def __post_init__(self) -> None:
        self.args = (self.symptom, self.message, self.measured, self.limit, self.fault)  # what pickle rebuilds it from

    def __str__(self) -> str:
        return self.message


class Refused(Exception):
    """The subject declined a configuration before serving. Only an optional requirement allows that."""


class HarnessError(Exception):
    """The suite or the machine could not run the case, which says nothing about the subject."""


class BadInput(Exception):
    """A file or argument that the user has to correct. Its message is one line that names the cause."""


class UnknownModel(HarnessError):
    """The subject cannot load a model's config even with an unquantized cache."""


# What a subject raises when the machine is short of something, or an adapter left one of its inputs unset.
_NOT_ITS_FAULT = re.compile(
    r"out of memory|No space left|NVIDIA driver|No CUDA GPUs|not compiled with CUDA|active drivers"
    r"|Failed to find C compiler|failed to be inspected|'NoneType'"
)
_OUR_CODE = re.compile(rf"^{re.escape(str(PACKAGE))}/|^{re.escape(str(SUITES))}/|triton/runtime/interpreter\.py$")
_GO_BETWEENS = re.compile(r"/torch/|tqconf/emulation/(graph|operations)\.py$")


def _innermost(frames: list[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """The last frame that does more than pass a call on to torch."""
    return next((frame for frame in reversed(frames) if not _GO_BETWEENS.search(frame.filename)), None)


def _place(frame: traceback.FrameSummary | None) -> str:
    return f" (at {Path(frame.filename).name}:{frame.lineno} in {frame.name})" if frame else ""


def calling_place() -> str:
    """Where the subject called torch from, for an observer of that call."""
    return _place(_innermost(traceback.extract_stack()[:-1]))


def describe(error: BaseException) -> str:
    """One line: the type, the message and the innermost frame."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if len(text) > 600:
        text = f"{text[:250]} ... {text[-350:]}"
    return text + _place(_innermost(traceback.extract_tb(error.__traceback__)))


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None and not isinstance(error, (Violation, Refused, HarnessError)):
        error = error.__cause__
    return error


@contextmanager
def subject_code(*, configuring: bool = False) -> Iterator[None]:
    """Turn whatever a call into a subject raises into a Violation, Refused or HarnessError.

    An exception belongs to the code that raised it, so an adapter that misses a renamed function gives an error,
    never a failure. While `configuring`, a subject may refuse with a ValueError or NotImplementedError.
    """
    try:
        yield
    except Exception as error:
        cause = _root_cause(error)
        if isinstance(cause, (Violation, Refused, HarnessError)):
            raise cause from cause.__cause__
        text = describe(cause)
        frames = traceback.extract_tb(cause.__traceback__)
        frame, importing = _innermost(frames), any(frame.name == "<module>" for frame in frames)
        # A kernel's error surfaces in whoever waits for it.
        ours = frame is not None and _OUR_CODE.search(frame.filename) and "CUDA error" not in text
        if ours or importing or isinstance(cause, (ImportError, OSError, MemoryError)) or _NOT_ITS_FAULT.search(text):
            raise HarnessError(f"cannot drive the subject: {text}") from error
        if configuring and isinstance(cause, (ValueError, NotImplementedError)):
            raise Refused(text) from error
        compiling = type(error).__module__.startswith("triton.compiler")
        raise Violation("compile-error" if compiling else "crash", text) from error
