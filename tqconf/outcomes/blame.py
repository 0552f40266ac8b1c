"""Decide whose fault a failure is: the subject's or the harness's, and TurboQuant's or not."""

import dis
import re
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tqconf.outcomes.deliberate import is_deliberate
from tqconf.outcomes.errors import HarnessError, Refused, Violation, describe, innermost_frame, is_in_package
from tqconf.outcomes.watchdog import Death, inside_subject
from tqconf.paths import PACKAGE, SUITES

NOT_TURBOQUANT = "wrong-without-turboquant"  # the symptom of a failure that the control has too

# How CUDA and torch's allocator say that the machine is short of something. They have no exception types for it.
_SHORTAGE = re.compile(r"out of memory|can't allocate memory|NVIDIA driver|No CUDA GPUs")
_CHECKS_OF_A_KERNEL = ("check_axis", "check_tensor")  # where Triton's interpreter refuses what its compiler refuses too
# As when memory runs out, or a limit of `ulimit` is passed.
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU, signal.SIGXFSZ)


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


def blame_for_death(death: Death) -> Exception:
    """Return the exception for a case whose process ended. The subject is blamed if its code was running."""
    loading = any(frame.endswith(" in _find_and_load") for frame in death.frames) and death.timed_out
    if not death.inside_subject or loading or -(death.status or 0) in _SENT_FROM_OUTSIDE:
        return HarnessError(f"the process that ran this case {death}")
    if death.timed_out:
        return Violation("hang", f"the subject {death}")
    return Violation("crash", f"the subject {death}", signature=death.signature)


def _raised_by_statement(error: BaseException, frame: traceback.FrameSummary | None) -> bool:
    """Tell whether the frame's own `raise` or `assert` made the exception, and not something that it called."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or frame is None:
        return True
    code = last.tb_frame.f_code
    return code.co_filename == frame.filename and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_the_subjects(error: BaseException) -> bool:
    """Tell whether an exception is the subject's, by its type and by where it was raised.

    Only the words of torch and CUDA count. What a subject says in an exception of its own never excuses it.
    """
    frames = traceback.extract_tb(error.__traceback__)
    frame = innermost_frame(frames)
    from_library = not _raised_by_statement(error, frame)
    if isinstance(error, (ImportError, MemoryError)) or (isinstance(error, OSError) and error.errno):
        return False
    if any(outer.name == "<module>" for outer in frames):  # it could not be imported
        return False
    if from_library and (_SHORTAGE.search(str(error)) or frames[-1].name == "_lazy_init"):
        return False
    if frame is None or (from_library and "CUDA error" in str(error)):  # a kernel's error surfaces in whoever waits
        return True
    file = Path(frame.filename)
    if is_in_package(frame, "triton") and file.parent.name == "runtime":  # its stand-in for a GPU, or its C compiler
        return file.name not in ("interpreter.py", "build.py", "driver.py") or frame.name in _CHECKS_OF_A_KERNEL
    return not (file.is_relative_to(PACKAGE) or file.is_relative_to(SUITES))


@contextmanager
def subject_code(*, configuring: bool = False) -> Iterator[None]:
    """Turn whatever a call into a subject raises into a Violation, Refused or HarnessError.

    An exception belongs to the code that raised it, so an adapter that misses a renamed function gives an error,
    never a failure. While `configuring`, a subject may refuse by raising a ValueError or NotImplementedError itself.
    """
    try:
        with inside_subject():
            yield
    except (Exception, SystemExit) as error:
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, (Violation, Refused, HarnessError)):
            cause = cause.__cause__
        if isinstance(cause, (Violation, Refused, HarnessError)):
            raise cause from cause.__cause__
        if not _is_the_subjects(cause):
            raise HarnessError(f"cannot drive the subject: {describe(cause)}") from error
        if configuring and isinstance(cause, (ValueError, NotImplementedError)) and is_deliberate(error):
            raise Refused(describe(cause)) from error
        compiling = type(error).__module__.startswith("triton.compiler")
        raise Violation("compile-error" if compiling else "crash", describe(cause)) from error
