"""Find the changes with which a deployment that lacks memory fits its GPU."""

from tqconf.deploy.judging import FITTING_CASES, VariantResults, judge
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.variants import Variant, cache_changes
from tqconf.report.deployment import fit_figure, safe_limits
from tqconf.report.model import DOES_NOT_START, FitFact
from tqconf.spec.cache_types import vllm_cache_type
from tqconf.spec.deployment import Limits


def lacks_memory(verdict: VariantResults) -> bool:
    has_plan = fit_figure(verdict.results, FitFact.CONTEXT) is not None
    return has_plan and any(result.symptom in (DOES_NOT_START, "unplanned-memory") for result in verdict.failures)


def ways_to_fit(inputs: DeploymentInputs, verdict: VariantResults, arguments: list[str]) -> list[Variant]:
    """Return the mildest change that fits and keeps the context, if there is one, and then a shorter context."""
    recipe, engine = inputs.recipe, inputs.recipe.engine
    context, limits = fit_figure(verdict.results, FitFact.CONTEXT), safe_limits(verdict.results)
    assert context
    assert limits
    lowered = engine.with_limits(limits.for_a_context(context))
    if limits.context >= context:
        return [lowered] if lowered else []
    fewer_requests = engine.with_limits(Limits(requests=limits.requests))
    own = vllm_cache_type(recipe.settings.cache)
    smaller = [
        change for kind, change in cache_changes(recipe).items() if kind.is_remedy and own and kind.bits < own.bits
    ]
    keeping_context = [(change, *fewer_requests) for change in [*engine.ways_to_make_room(recipe), *smaller]]
    judged = judge("making room", arguments, keeping_context, marked=FITTING_CASES) if keeping_context else {}
    fitting = [variant for variant, results in judged.items() if results.all_passed]
    return fitting[:1] + ([lowered] if limits.context else [])
