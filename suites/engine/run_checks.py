"""Does the build's scheduler take these requests to their end?"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller

from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import HarnessError, Refused, Violation
from tqconf.outcomes.measurements import assert_at_least, note
from tqconf.spec.planning import PlanRequest
from tqconf.spec.scheduling import PATIENCE, DryRequest, DryRun
from tqconf.subjects.process import SubjectProcess


def _checked_run(process: SubjectProcess, engine: PlanRequest, requests: list[DryRequest], seed: int) -> DryRun:
    run: DryRun = process.call(methodcaller("dry_run", engine, requests, seed))
    for request, answered in zip(requests, run.answered_tokens, strict=True):
        prompt = request.prompt_length(run.context_limit)
        hint = f"its prompt has {prompt} tokens, and {PATIENCE} steps gave none, after {run.preemptions} preemptions"
        assert_at_least("tokens of a request's answer", answered, request.answer_tokens, "request-never-ends", hint)
    return run


def _is_free_of(symptom: str, run: Callable[[], object]) -> bool | None:
    """Tell whether a run lacks this symptom. Return None if it ends in another way, which says nothing of this one."""
    try:
        run()
    except Violation as violation:
        return False if violation.symptom == symptom else None
    except (HarnessError, Refused):
        return None
    return True


def assert_requests_end(process: SubjectProcess, engine: PlanRequest, requests: list[DryRequest], seed: int) -> DryRun:
    """Check that each request gets its whole answer. A failure says whether an unquantized cache shares it."""
    try:
        run = _checked_run(process, engine, requests, seed)
    except Violation as violation:
        control = partial(_checked_run, process, engine.control, requests, seed)
        raise blame_by_control(violation, control_passes=_is_free_of(violation.symptom, control)) from None
    note("context limit", run.context_limit)
    return run
