"""Whether the deployment of `tqconf check` has the memory to start, and to get through its longest prompt."""

import math
from operator import methodcaller

from tqconf.attention.deployed import real_layer
from tqconf.attention.drivers import Drivers
from tqconf.machine.gpus import GIB
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Refused, Violation
from tqconf.outcomes.measurements import assert_at_most, note
from tqconf.plugin.markers import for_deployments, requirement
from tqconf.spec.deployment import Deployment, DoesNotStart, EffectiveSettings, MemorySettings
from tqconf.spec.planning import CachePlan, PlanRequest
from tqconf.subjects.process import SubjectProcess

from .memory_checks import unplanned_memory

pytestmark = for_deployments
CONTEXT_BYTES = 1.1 * GIB  # an estimate of the CUDA context and the graphs
STEP_OVER_MLP = 2  # an estimate of all of a step's activations, over those of its MLP
SCALE_BITS = 0.25  # that a quantized weight takes for the scale of its group
OTHER_GPU = "If the GPU has more memory, give --tq-gpu-memory=GIB."


def plan_of(process: SubjectProcess, deployment: Deployment, cache_bytes: int | None = None) -> CachePlan:
    request = PlanRequest(deployment.name, deployment.preset, deployment=deployment, cache_bytes=cache_bytes)
    plan: CachePlan = process.call(methodcaller("plan_cache", request))
    return plan


def weight_bytes(process: SubjectProcess, deployment: Deployment, memory: MemorySettings) -> float:
    """Estimate the weights on one GPU from the model that the build makes. Embeddings stay in 16 bits."""
    try:
        plan = plan_of(process, deployment)
    except (Refused, Violation) as failure:  # which the case for its start reports
        raise Inconclusive(f"its cache cannot be planned: {failure}") from None
    bits = min(deployment.weight_bits + SCALE_BITS, 16)
    whole = 2 * plan.embedding_parameters + (plan.parameters - plan.embedding_parameters) * bits / 8
    return max(whole - memory.offloaded_weight_bytes, 0)


def left_unused(deployment: Deployment, memory: MemorySettings) -> float:
    """Return the bytes that the build is sure to leave free when it sizes the cache itself."""
    if memory.cache_is_pinned:
        return 0
    return max((1 - memory.share) * deployment.gpu_bytes, memory.measured_margin_bytes or 0)


def plan_at_its_own_sizes(
    process: SubjectProcess, deployment: Deployment, memory: MemorySettings
) -> tuple[CachePlan, float]:
    """Return the plan, and the bytes that the GPU has for it. Only a size that the flags pin is certain."""
    weights = weight_bytes(process, deployment, memory)
    room = deployment.gpu_bytes - left_unused(deployment, memory) - weights - CONTEXT_BYTES
    room -= STEP_OVER_MLP * memory.mlp_bytes
    estimate = (
        f"of {deployment.gpu_bytes / GIB:.0f} GiB, about {weights / GIB:.1f} go to weights "
        f"of {deployment.weight_bits} bits, and about {max(room, 0) / GIB:.1f} are left for the cache"
    )
    note("memory", f"estimated: {estimate}")
    if room < 2**20 and not memory.cache_is_pinned:
        raise Inconclusive(f"it is not likely to fit: {estimate}. {OTHER_GPU}")
    try:
        plan = plan_of(process, deployment, cache_bytes=max(int(room), 1))
    except (Refused, Violation) as failure:
        if memory.cache_is_pinned and str(failure).startswith(("ValueError", "AssertionError")):
            raise DoesNotStart(f"the build refuses its sizes: {failure}") from None
        raise Inconclusive(
            f"it is not likely to fit: {estimate}. The build says of that: {failure} {OTHER_GPU}"
        ) from None
    if memory.cache_is_pinned and plan.cache_bytes > room:
        raise Inconclusive(
            f"it is not likely to fit: {estimate}, which takes {plan.cache_bytes / GIB:.1f}. {OTHER_GPU}"
        )
    return plan, room


@requirement("ENG-26")
def test_server_starts_with_its_own_flags_and_sizes(
    subject_process: SubjectProcess, drivers: Drivers, deployment: Deployment
) -> None:
    try:
        settings = drivers.settings_of(deployment)
        plan_at_its_own_sizes(subject_process, deployment, settings.memory)
    except DoesNotStart as refusal:
        builds_error = str(refusal).partition(": ")[2]
        raise Violation("does-not-start", str(refusal), signature=builds_error) from None
    if settings.not_judged:
        raise Inconclusive("; ".join(settings.not_judged))


def spare_bytes(process: SubjectProcess, deployment: Deployment, settings: EffectiveSettings) -> float:
    """Return what is known to be free while attention runs."""
    memory = settings.memory
    activations = memory.mlp_bytes
    if not memory.cache_is_pinned:
        return activations + left_unused(deployment, memory)
    plan, room = plan_at_its_own_sizes(process, deployment, memory)
    error_of_the_estimate = 0.1 * (deployment.gpu_bytes - room)
    return activations + max(room - plan.cache_bytes - error_of_the_estimate, 0)


@requirement("ENG-20")
def test_longest_prompt_fits_the_memory_that_is_left(
    subject_process: SubjectProcess, drivers: Drivers, deployment: Deployment
) -> None:
    settings = drivers.settings_of(deployment)
    if not (settings.prefix_caching or settings.chunked_prefill):
        raise NotApplicable("each prompt is computed in one step")
    spare = spare_bytes(subject_process, deployment, settings)
    layer, layers = real_layer(deployment, settings), settings.memory.attention_layers

    unplanned = unplanned_memory(drivers, layer, layers, settings.max_context, deployment.flags)

    if unplanned <= spare:
        assert_at_most("GiB that the planner did not count", unplanned / GIB, spare / GIB)
        return
    safe_context = 1024 * math.floor(settings.max_context * spare / unplanned / 1024)
    found = (
        f"a prompt of {settings.max_context:,} tokens takes {unplanned / GIB:.2f} GiB that the planner did not count, "
        f"and {spare / GIB:.2f} GiB are known to be spare. Up to --max-model-len {safe_context}, that is enough"
    )
    if settings.memory.cache_is_pinned or settings.memory.measured_margin_bytes is not None:
        share = math.floor(100 * (1 - unplanned / deployment.gpu_bytes)) / 100
        other = (
            "lower the cache's size" if settings.memory.cache_is_pinned else f"give --gpu-memory-utilization {share}"
        )
        raise Inconclusive(f"{found}. Set that, or {other}")
    raise Violation("unplanned-memory", found, unplanned / GIB, spare / GIB)
