"""Decide whose fault a failure is: the subject's or the harness's, and TurboQuant's or not."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tqconf.core.errors import HarnessError, Refused, Violation, describe, innermost_frame
from tqconf.core.paths import PACKAGE, SUITES

NOT_TURBOQUANT = "wrong-without-turboquant"  # the symptom of a failure that the control has too

# What a subject raises when the machine is short of something, or an adapter left one of its inputs unset.
_NOT_ITS_FAULT = re.compile(
    r"out of memory|No space left|NVIDIA driver|No CUDA GPUs|not compiled with CUDA|active drivers"
    r"|Failed to find C compiler|failed to be inspected|'NoneType'"
)
_OUR_CODE = re.compile(rf"^{re.escape(str(PACKAGE))}/|^{re.escape(str(SUITES))}/|triton/runtime/interpreter\.py$")


def blame_by_control(
    failure: Exception,
    *,
    control_passes: bool | None,
    if_shared: type[Exception] | None = None,
    control: str = "an unquantized cache",
) -> Exception:
    """Return the exception to raise for a failure, given how the control did in the same check (None: not asked).

    A failure that the control shares is not TurboQuant's. It stays a Violation, unless `if_shared` names another type.
    """
    if control_passes is None or control_passes:
        return failure
    message = f"{failure}; {control} gets it wrong too, so this is not TurboQuant's fault"
    if if_shared:
        return if_shared(message)
    assert isinstance(failure, Violation)
    return replace(failure, symptom=NOT_TURBOQUANT, message=message)


@contextmanager
def subject_code(*, configuring: bool = False) -> Iterator[None]:
    """Turn whatever a call into a subject raises into a Violation, Refused or HarnessError.

    An exception belongs to the code that raised it, so an adapter that misses a renamed function gives an error,
    never a failure. While `configuring`, a subject may refuse with a ValueError or NotImplementedError.
    """
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, (Violation, Refused, HarnessError)):
            cause = cause.__cause__
        if isinstance(cause, (Violation, Refused, HarnessError)):
            raise cause from cause.__cause__
        text = describe(cause)
        frames = traceback.extract_tb(cause.__traceback__)
        frame = innermost_frame(frames)
        importing = any(frame.name == "<module>" for frame in frames)
        # A kernel's error surfaces in whoever waits for it.
        ours = frame is not None and _OUR_CODE.search(frame.filename) and "CUDA error" not in text
        if ours or importing or isinstance(cause, (ImportError, OSError, MemoryError)) or _NOT_ITS_FAULT.search(text):
            raise HarnessError(f"cannot drive the subject: {text}") from error
        if configuring and isinstance(cause, (ValueError, NotImplementedError)):
            raise Refused(text) from error
        compiling = type(error).__module__.startswith("triton.compiler")
        raise Violation("compile-error" if compiling else "crash", text) from error
