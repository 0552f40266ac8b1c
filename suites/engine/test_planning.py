"""Start-up as far as an allocated cache, from configs with no weights: the build's own planner, model and runner."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import methodcaller

import pytest

from reference_kernels.formats import PRESETS
from tqconf.outcomes.errors import HarnessError, Inconclusive, NotApplicable, Refused, UnknownModel, Violation
from tqconf.outcomes.measurements import assert_at_least, assert_at_most, note
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.models import attention_heads, layer_types
from tqconf.spec.needs import Need
from tqconf.spec.planning import CachePlan, Drafter, JsonFlag, PlanRequest
from tqconf.subjects.process import SubjectProcess

from .plan_checks import assert_layers, assert_pages_hold_slots, assert_plan
from .refusal_checks import CHECKS, plan_cache, plan_or_refusal

pytestmark = needs(Need.PLANNER)
MODELS = ["qwen3-8b", "qwen3.6-27b", "qwen3.5-122b", "qwen3-next", "nemotron-h"]
REAL_DEPTH = {"qwen3-8b": 36, "qwen3.6-27b": 64}
# The cache's flags that take a number or a list. The build itself lists those that take one of a few values.
FLAG_VALUES: dict[str, list[object]] = {
    "block_size": [8, 16, 32, 64, 128, 256],
    "mamba_block_size": [256, 8192],
    "prefix_match_unit": [16, 64],
    "prefix_cache_retention_interval": [None],
    "kv_cache_dtype_skip_layers": [("sliding_window",)],
    "disable_hybrid_kv_cache_manager": [True],
}


def supported_plan(subject_process: SubjectProcess, request: PlanRequest) -> CachePlan:
    """Plan the cache, and note the facts that give the case its cell in the report's support table."""
    note("model", request.model)
    note("preset", request.preset)
    note("head size", attention_heads(request.model).head_dim)
    return plan_cache(subject_process, request)


@requirement("ENG-13")
@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("model", MODELS)
def test_cache_is_planned_and_allocated(
    subject_process: SubjectProcess, model: str, preset: str, tensor_parallel: int
) -> None:
    request = PlanRequest(model, preset, tensor_parallel)

    plan = supported_plan(subject_process, request)

    assert_plan(plan, request)


@requirement("ENG-14")
@pytest.mark.parametrize(("model", "preset"), [("qwen3-8b", "3bit_nc"), ("qwen3.6-27b", "k8v4")])
def test_layer_left_unquantized(subject_process: SubjectProcess, model: str, preset: str) -> None:
    """In the hybrid, that makes three kinds of page."""
    request = PlanRequest(model, preset, unquantized_layers=(3,))

    plan = plan_cache(subject_process, request)

    assert_plan(plan, request)


@requirement("ENG-15")
@pytest.mark.parametrize("drafts", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3.6-27b"])
def test_decode_graphs_hold_whole_verify_steps(subject_process: SubjectProcess, model: str, drafts: int) -> None:
    plan = plan_cache(subject_process, PlanRequest(model, "4bit_nc", drafts=drafts))

    note("graph mode", plan.graph_mode)
    if not plan.graph_mode.startswith("FULL"):
        raise NotApplicable(f"the graph mode {plan.graph_mode} has no full graphs")
    if not plan.decode_graph_tokens:
        raise Inconclusive(f"the graph mode is {plan.graph_mode}, but no full graph was seen to be planned")
    ragged = [tokens for tokens in plan.decode_graph_tokens if tokens % (drafts + 1)]
    assert_at_most(f"graph sizes that {drafts + 1} does not divide", len(ragged), 0, "ragged-graph", f"sizes {ragged}")


@requirement("ENG-16")
@pytest.mark.parametrize("preset", ["k8v4", "3bit_nc"])
def test_block_larger_than_the_batch_budget(subject_process: SubjectProcess, preset: str) -> None:
    """With prefix caching, a hybrid's chunks end on block edges. A clear refusal names the setting to raise."""
    request = PlanRequest("qwen3.6-27b", preset, batch_tokens=2048, prefix_caching=True)
    budget = ("max_num_batched_tokens", request.batch_tokens)

    plan = plan_or_refusal(subject_process, request, [budget], (*CHECKS, "AssertionError"))  # as vLLM 0.20.0 does

    assert_at_least("tokens of a long prompt in the first step", plan.first_step_tokens, 1, "hang")


@contextmanager
def unknown_model_as_a_refusal() -> Iterator[None]:
    try:
        yield
    except UnknownModel as unknown:
        raise Refused(str(unknown)) from unknown


def gemma_4(preset: str) -> PlanRequest:
    """The sliding layers stay unquantized, since TurboQuant need not have a window."""
    sliding = tuple(index for index, kind in layer_types("gemma-4").items() if kind == "sliding")
    return PlanRequest("gemma-4", preset, unquantized_layers=sliding)


@requirement("ENG-17")
@pytest.mark.parametrize("preset", PRESETS)
def test_model_with_sliding_and_global_layers(subject_process: SubjectProcess, preset: str) -> None:
    request = gemma_4(preset)
    with unknown_model_as_a_refusal():
        plan = supported_plan(subject_process, request)

    assert_layers(plan, request)
    assert_pages_hold_slots(plan, request)


@requirement("ENG-17")
def test_global_layers_with_as_many_kv_heads_as_sliding_ones(subject_process: SubjectProcess) -> None:
    """The unquantized last layer then has the largest page, and the padded pages of the sliding layers must grow."""
    overrides = JsonFlag(num_key_value_heads=attention_heads("gemma-4").kv)
    request = replace(gemma_4("4bit_nc"), settings=(("hf_overrides", overrides),))
    with unknown_model_as_a_refusal():
        plan = plan_cache(subject_process, request)

    assert_layers(plan, request)
    assert_pages_hold_slots(plan, request)


def assert_planned_or_refused(subject_process: SubjectProcess, requests: dict[str, PlanRequest]) -> None:
    """Check each request that the build takes with an unquantized cache. The report says which it refuses."""
    reasons: list[Exception] = []
    for name, request in requests.items():
        try:
            plan_cache(subject_process, request.control)
        except HarnessError as reason:
            note(f"not tried: {name}", reason)
            reasons.append(NotApplicable(str(reason)) if isinstance(reason, UnknownModel) else reason)
            continue
        try:
            assert_plan(plan_or_refusal(subject_process, request, request.settings), request)
        except Refused as refusal:
            note(f"refused: {name}", refusal)
            reasons.insert(0, refusal)
        except Violation as violation:
            raise replace(violation, message=f"{name}: {violation.message}") from None
    if len(reasons) == len(requests):
        raise reasons[0]


def with_settings(settings: Iterable[tuple[str, object]]) -> dict[str, PlanRequest]:
    return {
        f"{model} with {name}={value}": PlanRequest(model, "4bit_nc", prefix_caching=True, settings=((name, value),))
        for name, value in settings
        for model in REAL_DEPTH
    }


@requirement("ENG-21")
@pytest.mark.parametrize("drafter", ["ngram", "mtp", "draft_model", "eagle3", "dflash"])
def test_whole_model_with_a_drafter(subject_process: SubjectProcess, drafter: Drafter) -> None:
    """At the real depth, a drafter's one layer makes the groups of layers uneven."""
    models = ["qwen3.6-27b"] if drafter == "mtp" else list(REAL_DEPTH)
    requests = {
        model: PlanRequest(model, "4bit_nc", drafts=3, drafter=drafter, depth=REAL_DEPTH[model]) for model in models
    }

    assert_planned_or_refused(subject_process, requests)


@requirement("ENG-21")
@pytest.mark.parametrize("flag", FLAG_VALUES)
def test_values_of_a_cache_flag(subject_process: SubjectProcess, flag: str) -> None:
    assert_planned_or_refused(subject_process, with_settings((flag, value) for value in FLAG_VALUES[flag]))


@requirement("ENG-21")
def test_every_choice_that_the_builds_cache_flags_offer(subject_process: SubjectProcess) -> None:
    choices = subject_process.call(methodcaller("cache_flag_choices"))

    assert_planned_or_refused(subject_process, with_settings(choices))
