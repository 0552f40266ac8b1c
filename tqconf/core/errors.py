"""The ways in which a case or a command does not succeed, and how an exception is described in one line."""

import re
import traceback
from dataclasses import dataclass
from pathlib import Path

_PASSES_CALLS_ON = re.compile(r"/torch/|tqconf/emulation/(graph|operations)\.py$")


@dataclass
class Violation(AssertionError):
    """The subject broke a requirement. `symptom` names the kind of failure, which known faults are matched on."""

    symptom: str
    message: str
    measured: float | None = None
    limit: float | None = None
    fault: str | None = None  # set if a server's log has already named it

    def __post_init__(self) -> None:
        self.args = (self.symptom, self.message, self.measured, self.limit, self.fault)  # what pickle rebuilds it from

    def __str__(self) -> str:
        return self.message


class Refused(Exception):
    """The subject declined a configuration before serving. Only an optional requirement allows that."""


class HarnessError(Exception):
    """The suite or the machine could not run the case, which says nothing about the subject."""


class BadInput(Exception):
    """The user has to correct a file or an argument. The message is one line that names the cause."""


class UnknownModel(HarnessError):
    """The subject cannot load a model's config even with an unquantized cache."""


def innermost_frame(frames: list[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """Return the last frame that does more than pass a call on to torch."""
    return next((frame for frame in reversed(frames) if not _PASSES_CALLS_ON.search(frame.filename)), None)


def describe_place(frames: list[traceback.FrameSummary]) -> str:
    frame = innermost_frame(frames)
    return f" (at {Path(frame.filename).name}:{frame.lineno} in {frame.name})" if frame else ""


def describe(error: BaseException) -> str:
    """Return one line with the exception's type, its message and its innermost frame."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if len(text) > 600:
        text = f"{text[:250]} ... {text[-350:]}"
    return text + describe_place(traceback.extract_tb(error.__traceback__))
