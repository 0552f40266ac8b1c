"""Did the build plan a cache, refuse a setting, or crash on it?"""

import re
from collections.abc import Iterable
from operator import methodcaller
from typing import Any

from tqconf.outcomes.deliberate import is_deliberate
from tqconf.outcomes.errors import Refused, Violation
from tqconf.spec.planning import CachePlan, PlanRequest
from tqconf.subjects.process import SubjectProcess

CHECKS = ("ValueError", "NotImplementedError")  # the exceptions by which a build refuses


def plan_cache(subject_process: SubjectProcess, request: PlanRequest) -> CachePlan:
    plan: CachePlan = subject_process.call(methodcaller("plan_cache", request))
    return plan


def _names_the_setting(message: str, flag: str, value: object) -> bool:
    """Tell whether a message has a flag as the user wrote it, or with its value. `block_size` alone is in many."""
    as_written = f"--{flag.replace('_', '-')}"
    with_value = rf"\b{flag}\W{{1,3}}{re.escape(str(value))}(?!\w)"
    return re.search(f"{as_written}|{with_value}", message) is not None


def _stops_on_purpose(subject: Any, request: PlanRequest) -> bool:
    """Start the engine once more in the subject's process, where the exception still has its traceback."""
    try:
        subject.dry_run(request, [], seed=0)
    except Violation as failure:
        return is_deliberate(failure.__cause__ or failure)
    return False


def plan_or_refusal(
    subject_process: SubjectProcess,
    request: PlanRequest,
    settings: Iterable[tuple[str, object]],
    checks: tuple[str, ...] = CHECKS,
) -> CachePlan:
    """Plan the cache. A check of the build's own that stops the start is a refusal; an accident is a crash.

    Once the build has taken its configuration, a check has to name one of these settings.
    """
    try:
        return plan_cache(subject_process, request)
    except Violation as violation:
        message = violation.message
        names_one = message.startswith(checks) and any(_names_the_setting(message, *setting) for setting in settings)
        if names_one and subject_process.call(_stops_on_purpose, request):
            raise Refused(message) from violation
        raise
