"""Find the smallest changes that make a deployment safe, each verified by running its cases again."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from reference_kernels.formats import PRESETS
from tqconf.deploy.judging import VariantResults, judge
from tqconf.deploy.room import lacks_memory, ways_to_fit
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.variants import FEATURES, Variant, cache_changes, search, workarounds_of
from tqconf.recipes.which_build import has_our_plugin
from tqconf.report.model import layer_of
from tqconf.runner.runs import stop_runs
from tqconf.servers.engines.base import Recipe, Workaround

MOST_ROUNDS = 3
_NOT_FAILED = {"passed", "unsupported"}
Remedies = dict[Variant, VariantResults]


def _mended_cases(judgement: VariantResults) -> set[str]:
    """Return the cases that ran, and that passed or were out of reach with all of their parameters."""
    unmended = {result.function for result in judgement.results if result.outcome not in _NOT_FAILED}
    return {result.function for result in judgement.results} - unmended


def _left_failing(
    base: Variant, workarounds: list[Workaround], failing: set[str], arguments: list[str]
) -> dict[Workaround, set[str]]:
    """Run only the cases that failed, with each workaround alone, and return those that it does not mend."""
    if not failing:
        return {workaround: set() for workaround in workarounds}
    singles = judge("trying each setting", [*arguments, *sorted(failing)], [(*base, one) for one in workarounds])
    return {variant[-1]: failing - _mended_cases(judgement) for variant, judgement in singles.items()}


def _mending(judgements: Remedies, verdict: VariantResults) -> Remedies:
    failing = {result.function for result in verdict.failures}
    return {variant: judgement for variant, judgement in judgements.items() if judgement.mends(failing)}


def _verify(variants: list[Variant], verdict: VariantResults, arguments: list[str], *, other_kernels: bool) -> Remedies:
    """Run all cases. The kernels' own are left out if they have passed, and no variant brings other kernels."""
    layers = [] if other_kernels else ["suites/e2e", "suites/engine"]
    return _mending(judge("verifying", [*arguments, *layers], variants), verdict)


def _search_flags(
    recipe: Recipe, base: Variant, workarounds: list[Workaround], verdict: VariantResults, arguments: list[str]
) -> Remedies:
    failing = {result.function for result in verdict.failures if not result.is_served}
    left = _left_failing(base, workarounds, failing, arguments)
    replacements = recipe.engine.replacements(recipe)
    kernels_have_passed = {one.outcome for one in verdict.results if layer_of(one.id) == "kernels"} <= _NOT_FAILED
    found: Remedies = {}

    def may_help(variant: Variant) -> bool:
        return not failing.intersection(*(left[workaround] for workaround in variant))

    def verify(variants: list[Variant]) -> dict[Variant, bool]:
        other_kernels = not kernels_have_passed or any(one in replacements for variant in variants for one in variant)
        found.update(_verify([base + variant for variant in variants], verdict, arguments, other_kernels=other_kernels))
        return {variant: base + variant in found for variant in variants}

    for _ in islice(search(workarounds, verify, may_help), MOST_ROUNDS):
        if found:
            break
    return found


def _mend_faults(
    inputs: DeploymentInputs, base: Variant, verdict: VariantResults, arguments: list[str], *, emulated: bool
) -> Remedies:
    """Search on top of the changes in `base`, with which the cases gave this verdict.

    Another backend takes a process of its own, which runs beside the search unless both need the GPU. So does fp8,
    whose kernels only a GPU can judge.
    """
    recipe = inputs.recipe
    offered = [workaround for workaround in workarounds_of(recipe) if workaround.setting != FEATURES[0]]
    offered += [workaround for workaround in recipe.engine.replacements(recipe) if workaround.apply(recipe) != recipe]
    of_flags = [workaround for workaround in offered if workaround.apply(recipe).environment == recipe.environment]
    apart = [workaround for workaround in offered if workaround not in of_flags and has_our_plugin(inputs.launch)]
    serves = not emulated and any(result.is_served for result in verdict.results)
    if serves and recipe.settings.cache in PRESETS:
        apart += [change for kind, change in cache_changes(recipe).items() if kind.name == "fp8"]

    def verify_apart() -> Remedies:
        verified = [_verify([(*base, workaround)], verdict, arguments, other_kernels=True) for workaround in apart]
        return {variant: judgement for one in verified for variant, judgement in one.items()}

    with ThreadPoolExecutor(1) as pool:  # the search stays in the main thread, which is the one that sees an interrupt
        beside = None if serves else pool.submit(verify_apart)
        try:
            found = _search_flags(recipe, base, of_flags, verdict, arguments)
            return found | (beside.result() if beside else verify_apart())
        except BaseException:
            stop_runs()  # or the pool would wait for the other thread's run to end
            raise


def find_remedies(
    inputs: DeploymentInputs, verdict: VariantResults, arguments: list[str], *, emulated: bool
) -> Remedies:
    """Return the verified changes that keep a quantized cache. A deployment has to fit before its faults can show."""
    if not lacks_memory(verdict):
        return _mend_faults(inputs, (), verdict, arguments, emulated=emulated)
    if not (ways := ways_to_fit(inputs, verdict, arguments)):
        return {}
    judged = judge("verifying", arguments, ways)
    if (found := _mending(judged, verdict)) or not judged[ways[0]].failures:
        return found
    return _mend_faults(inputs, ways[0], judged[ways[0]], arguments, emulated=emulated)
