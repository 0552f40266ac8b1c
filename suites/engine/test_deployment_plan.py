"""The deployment of `tqconf check`, started as far as its cache and its scheduler, with no weights."""

from operator import methodcaller

from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.deployed import engine_of
from tqconf.attention.drivers import Drivers
from tqconf.outcomes.errors import NotApplicable, Violation
from tqconf.outcomes.measurements import assert_at_least, assert_at_most
from tqconf.plugin.markers import for_deployments, requirement
from tqconf.spec.deployment import Deployment
from tqconf.spec.planning import CachePlan, PlanRequest
from tqconf.subjects.process import SubjectProcess

pytestmark = for_deployments


def plan_of(subject_process: SubjectProcess, deployment: Deployment) -> CachePlan:
    plan: CachePlan = subject_process.call(methodcaller("plan_cache", PlanRequest.of(deployment)))
    return plan


@requirement("ENG-13")
def test_server_starts_with_a_quantized_cache(
    subject_process: SubjectProcess, drivers: Drivers, deployment: Deployment
) -> None:
    settings = drivers.settings_of(deployment)

    plan = plan_of(subject_process, deployment)

    if not any(layer.kind == "turboquant" for layer in plan.layers.values()):
        raise Violation("wrong-layers", "no layer has a TurboQuant cache")
    for index, layer in plan.layers.items():
        assert_at_least(f"bytes in a page of layer {index}", layer.page_bytes, layer.content_bytes, "wrong-page")
    assert_at_least("tokens of a long prompt in the first step", plan.first_step_tokens, 1, "hang")
    ragged = [tokens for tokens in plan.decode_graph_tokens if tokens % (settings.drafts + 1)]
    assert_at_most("graph sizes that hold part of a verify step", len(ragged), 0, "ragged-graph", f"sizes {ragged}")


def continues_beside_a_longer_prompt(step: list[tuple[int, int]]) -> bool:
    """Tell whether a request goes on with several tokens, in a step whose longest request is a fresh prompt."""
    longest_is_fresh = any(cached == 0 and new == max(map(sum, step)) for cached, new in step)
    return longest_is_fresh and any(cached and new > 1 for cached, new in step)


@requirement("ENG-6")
def test_longer_prompt_joins_a_request_with_a_context(
    subject_process: SubjectProcess, drivers: Drivers, deployment: Deployment
) -> None:
    """That request is in a verify step, or else in a later chunk, if the build's scheduler makes such a step."""
    settings = drivers.settings_of(deployment)
    if settings.max_requests == 1:
        raise NotApplicable("it takes one request at a time")
    engine = drivers.engine(engine_of(deployment, settings, drivers.device))
    steps = [] if settings.speculation else plan_of(subject_process, deployment).steps
    new = 6 if any(map(continues_beside_a_longer_prompt, steps)) else engine.config.decode_len
    engine.prefill(lengths=[16, 0])

    assert_matches_oracle(engine.step(new_tokens=[new, 16 + new + 4]))
