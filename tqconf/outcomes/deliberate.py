"""Tell an exception that a subject meant to raise from one that its code ran into."""

import dis
import sys

_LIBRARIES = {"torch", "numpy", "triton", *sys.stdlib_module_names}


def is_deliberate(error: BaseException) -> bool:
    """Tell whether a `raise` or `assert` of the subject's own made the exception, and not a builtin or a library.

    An exception of another type than checks raise, such as "the worker failed", only passes its cause on.
    """
    if type(error).__module__.startswith("pydantic"):  # a field's declared limits, or what a validator raised
        raised = [detail.get("ctx", {}).get("error") for detail in getattr(error, "errors", list)()]
        return all(is_deliberate(one) for one in raised if isinstance(one, BaseException))
    if error.__cause__ and not isinstance(error, (ValueError, NotImplementedError, AssertionError)):
        return is_deliberate(error.__cause__)
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
