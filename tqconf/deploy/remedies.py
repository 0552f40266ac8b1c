"""Find the smallest changes that make a deployment safe, each verified by running its cases again."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from tqconf.deploy.judging import VariantResults, judge
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.variants import FEATURES, Variant, applied, search, workarounds_of
from tqconf.recipes.which_build import has_our_plugin
from tqconf.report.model import layer_of
from tqconf.runner.runs import stop_runs
from tqconf.servers.engines.base import Recipe, Workaround

MOST_ROUNDS = 3
Remedies = dict[Variant, VariantResults]


def _mended_cases(judgement: VariantResults) -> set[str]:
    """Return the cases that ran, and that passed or were out of reach with all of their parameters."""
    unmended = {result.function for result in judgement.results if result.outcome not in ("passed", "unsupported")}
    return {result.function for result in judgement.results} - unmended


def _left_failing(workarounds: list[Workaround], failing: set[str], arguments: list[str]) -> dict[Workaround, set[str]]:
    """Run only the cases that failed, with each fallback alone, and return those that it does not mend."""
    if not failing:
        return {workaround: set() for workaround in workarounds}
    singles = judge(
        "trying each setting", [*arguments, *sorted(failing)], [(workaround,) for workaround in workarounds]
    )
    return {workaround: failing - _mended_cases(judgement) for (workaround,), judgement in singles.items()}


def _verify(variants: list[Variant], verdict: VariantResults, arguments: list[str], *, other_kernels: bool) -> Remedies:
    """Run all cases. The kernels' own are left out if they have passed, and no variant brings other kernels."""
    layers = [] if other_kernels else ["suites/e2e", "suites/engine"]
    failing = {result.function for result in verdict.failures}
    judgements = judge("verifying", [*arguments, *layers], variants)
    return {variant: judgement for variant, judgement in judgements.items() if judgement.mends(failing)}


def _search_flags(
    recipe: Recipe, workarounds: list[Workaround], verdict: VariantResults, arguments: list[str]
) -> Remedies:
    failing = {result.function for result in verdict.failures if not result.is_served}
    left = _left_failing(workarounds, failing, arguments)
    replacements = recipe.engine.replacements(recipe)
    found: Remedies = {}

    def may_help(variant: Variant) -> bool:
        return not failing.intersection(*(left[workaround] for workaround in variant))

    def verify(variants: list[Variant]) -> dict[Variant, bool]:
        other_kernels = any(layer_of(case) == "kernels" for case in failing) or any(
            workaround in replacements for variant in variants for workaround in variant
        )
        found.update(_verify(variants, verdict, arguments, other_kernels=other_kernels))
        return {variant: variant in found for variant in variants}

    for _ in islice(search(workarounds, verify, may_help), MOST_ROUNDS):
        if found:
            break
    return found


def find_remedies(
    inputs: DeploymentInputs, verdict: VariantResults, arguments: list[str], *, emulated: bool
) -> Remedies:
    """Return the verified changes that keep a quantized cache: those with the fewest flags first, another backend last.

    A change of variables takes a process of its own, which runs beside the search unless both need the GPU.
    """
    recipe = inputs.recipe
    offered = [workaround for workaround in workarounds_of(recipe) if workaround.setting != FEATURES[0]]
    offered += [workaround for workaround in recipe.engine.replacements(recipe) if workaround.apply(recipe) != recipe]
    of_flags = [workaround for workaround in offered if workaround.apply(recipe).environment == recipe.environment]
    of_variables = [
        (workaround,) for workaround in offered if workaround not in of_flags and has_our_plugin(inputs.launch)
    ]

    def verify_variables() -> Remedies:
        verified = [_verify([variant], verdict, arguments, other_kernels=True) for variant in of_variables]
        return {variant: judgement for one in verified for variant, judgement in one.items()}

    serves = not emulated and any(result.is_served for result in verdict.results)
    with ThreadPoolExecutor(1) as pool:  # the search stays in the main thread, which is the one that sees an interrupt
        beside = None if serves else pool.submit(verify_variables)
        try:
            found = _search_flags(recipe, of_flags, verdict, arguments)
            found |= beside.result() if beside else verify_variables()
        except BaseException:
            stop_runs()  # or the pool would wait for the other thread's run to end
            raise

    def size(variant: Variant) -> tuple[bool, int, bool]:
        changed = applied(recipe, variant)
        return variant in of_variables, len(variant), changed.settings.speculation != recipe.settings.speculation

    return {variant: found[variant] for variant in sorted(found, key=size)}
