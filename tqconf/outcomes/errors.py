"""The ways in which a case or a command does not succeed, and how an exception is described in one line."""

import sys
import traceback
from dataclasses import astuple, dataclass
from pathlib import Path

from tqconf.paths import PACKAGE
from tqconf.text.redaction import redact

_PASS_CALLS_ON = {str(PACKAGE / "emulation" / name) for name in ("graph.py", "operations.py")}
QUOTE_THE_SUBJECT = ("crash", "compile-error", "refused")  # with these symptoms, a message is the subject's own error


@dataclass
class Violation(AssertionError):
    """The subject broke a requirement. `symptom` names the kind of failure, which known faults are matched on."""

    symptom: str
    message: str
    measured: float | None = None
    limit: float | None = None
    fault: str | None = None  # set if a server's log has already named it
    # What a baseline tells it by from other failures with this symptom: the subject's own error, or a name such as
    # SIGSEGV. Give it for a crash whose message has words of the suite.
    signature: str = ""

    def __post_init__(self) -> None:
        if not self.signature and self.symptom in QUOTE_THE_SUBJECT:
            self.signature = self.message
        self.args = astuple(self)  # what pickle rebuilds it from

    def __str__(self) -> str:
        return self.message


class Refused(Exception):
    """The subject declined a configuration before serving. Only an optional requirement allows that."""


class NotApplicable(Refused):
    """The subject is known to lack what a case is about, such as CUDA graphs, so it cannot break the requirement."""


class HarnessError(Exception):
    """The suite or the machine could not run the case, which says nothing about the subject."""


class Inconclusive(HarnessError):
    """The case ran, but what it saw neither convicts nor acquits the subject."""


class UnknownModel(HarnessError):
    """The subject cannot load a model's config even with an unquantized cache."""


def is_in_package(frame: traceback.FrameSummary, package: str) -> bool:
    """Tell whether a frame is in the package that is imported under this name, and not just in a folder so named."""
    return any(
        Path(frame.filename).is_relative_to(folder) for folder in getattr(sys.modules.get(package), "__path__", [])
    )


def innermost_frame(frames: list[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """Return the last frame that does more than pass a call on to torch or NumPy."""
    for frame in reversed(frames):
        if not (frame.filename in _PASS_CALLS_ON or is_in_package(frame, "torch") or is_in_package(frame, "numpy")):
            return frame
    return None


def describe_place(frames: list[traceback.FrameSummary]) -> str:
    frame = innermost_frame(frames)
    return f" (at {Path(frame.filename).name}:{frame.lineno} in {frame.name})" if frame else ""


def describe(error: BaseException) -> str:
    """Return one line with the exception's type, its message and its innermost frame."""
    text = f"{type(error).__name__}: {' '.join(redact(str(error)).split())}"
    if len(text) > 600:
        text = f"{text[:250]} ... {text[-350:]}"
    return text + describe_place(traceback.extract_tb(error.__traceback__))
