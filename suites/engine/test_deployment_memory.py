"""Whether the deployment of `tqconf check` has the memory to start, and to get through its longest prompt."""

from operator import methodcaller

from tqconf.attention.deployed import real_layer
from tqconf.attention.drivers import Drivers
from tqconf.deploy.fit import WORKING_ERROR, Fit
from tqconf.machine.gpus import GIB
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Refused, Violation
from tqconf.outcomes.measurements import assert_at_most, note
from tqconf.plugin.markers import fits_a_deployment, for_deployments, needs_no_start, requirement, starts_a_deployment
from tqconf.report.model import DOES_NOT_START, REFUSES_FLAGS, FitFact
from tqconf.servers.engines.vllm import VLLM
from tqconf.spec.catalog import known_fault
from tqconf.spec.deployment import Deployment, DoesNotStart, Limits
from tqconf.spec.planning import CachePlan, PlanRequest
from tqconf.subjects.process import SubjectProcess

from .memory_checks import unplanned_memory

pytestmark = [for_deployments, fits_a_deployment, needs_no_start]
OTHER_GPU = "If the GPU has more memory, give --tq-gpu-memory=GIB."


def plan_of(process: SubjectProcess, deployment: Deployment, cache_bytes: int | None = None) -> CachePlan:
    plan: CachePlan = process.call(methodcaller("plan_cache", PlanRequest.of(deployment, cache_bytes)))
    return plan


def fit_of(process: SubjectProcess, deployment: Deployment) -> Fit:
    settings = process.call(methodcaller("settings_of", deployment))
    plan = plan_of(process, deployment)
    assert plan.sizes
    note("settings", settings.describe(deployment.preset, plan.graph_mode))
    return Fit(deployment, settings, plan.sizes)


def note_limits(limits: Limits) -> None:
    note(FitFact.LONGEST_CONTEXT, limits.context)
    note(FitFact.MOST_REQUESTS, limits.requests)
    note(FitFact.MEMORY_PERCENT, limits.memory_percent)


def advice(limits: Limits, context: int) -> str:
    flags = " ".join(change.name for change in VLLM.with_limits(limits.for_a_context(context)))
    return f"It fits with {flags}." if limits.context and flags else "No context fits for certain."


def why_refused(process: SubjectProcess, deployment: Deployment, cache_bytes: float) -> str | None:
    """Start the build with a cache of this size, and return its words if it does not take that."""
    try:
        plan_of(process, deployment, max(int(cache_bytes), 1))
    except (Refused, Violation) as failure:
        return str(failure)
    return None


def assert_fits(process: SubjectProcess, fit: Fit) -> None:
    """Pass only what fits if the estimate is too high, and fail only what does not fit if it is too low."""
    deployment, context = fit.deployment, fit.settings.max_context
    cache, spare = fit.cache(context), fit.spare(context)
    refusal = why_refused(process, deployment, cache - fit.cache_error)
    if not refusal and spare >= fit.spare_error:
        return
    if beyond := fit.settings.memory.not_modelled:
        raise Inconclusive(f"whether it fits depends on {', '.join(beyond)}, which only the real server shows")
    if refusal and (words := why_refused(process, deployment, cache + fit.cache_error)):
        margin = "" if fit.pinned else f", even with {fit.cache_error / GIB:.1f} GiB more than estimated"
        raise Violation(DOES_NOT_START, f"the build refuses its sizes{margin}: {words}", signature=words)
    if spare < -max(fit.spare_error, WORKING_ERROR):
        raise Violation(DOES_NOT_START, f"it does not fit the GPU: {fit.describe()}", signature="out of memory")
    step = advice(fit.safe_limits(), context)
    raise Inconclusive(f"it is too close to the GPU's limit for an estimate to tell. {step} {OTHER_GPU}")


@requirement("ENG-26")
@starts_a_deployment
def test_server_starts_with_its_own_flags_and_sizes(subject_process: SubjectProcess, deployment: Deployment) -> None:
    try:
        fit = fit_of(subject_process, deployment)
    except DoesNotStart as refusal:
        note(REFUSES_FLAGS, "yes")
        builds_error = str(refusal).partition(": ")[2]
        raise Violation(DOES_NOT_START, str(refusal), signature=builds_error) from None
    except (Refused, Violation) as failure:
        symptom = failure.symptom if isinstance(failure, Violation) else "refused"
        fault = known_fault("ENG-13", symptom, str(failure), "vllm")
        raise Violation(DOES_NOT_START, f"the build says: {failure}", fault=fault, signature=str(failure)) from None
    note("memory", fit.describe())
    note(FitFact.TOKENS, fit.tokens())
    note(FitFact.TOKEN_BYTES, fit.planned.token_bytes)
    note(FitFact.CONTEXT, fit.settings.max_context)
    note_limits(fit.safe_limits())

    assert_fits(subject_process, fit)
    if fit.settings.not_judged:
        raise Inconclusive("; ".join(fit.settings.not_judged))


@requirement("ENG-20")
def test_longest_prompt_fits_the_memory_that_is_left(
    subject_process: SubjectProcess, drivers: Drivers, deployment: Deployment
) -> None:
    try:
        fit = fit_of(subject_process, deployment)
    except (Refused, Violation) as failure:  # which the case for its start reports
        raise Inconclusive(f"its cache cannot be planned: {failure}") from None
    settings, context = fit.settings, fit.settings.max_context
    if not (settings.prefix_caching or settings.chunked_prefill):
        raise NotApplicable("each prompt is computed in one step")
    layer, layers = real_layer(deployment, settings), settings.memory.attention_layers

    unplanned = unplanned_memory(drivers, layer, layers, context, deployment.flags)

    limits = fit.safe_limits(unplanned / context)
    note_limits(limits)
    least, most = fit.free_for_attention(context)
    if unplanned <= least:
        assert_at_most("GiB that the planner did not count", unplanned / GIB, least / GIB)
        return
    found = (
        f"a prompt of {context:,} tokens takes {unplanned / GIB:.2f} GiB that the planner did not count, and "
        f"{least / GIB:.2f} to {most / GIB:.2f} GiB are free. {advice(limits, context)}"
    )
    if unplanned <= most + WORKING_ERROR or settings.memory.not_modelled:
        raise Inconclusive(found)
    raise Violation("unplanned-memory", found, unplanned / GIB, most / GIB)
