"""The search of `tqconf isolate`: serve variants of a recipe with its own command, and time those that are right."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tqconf.deploy.judging import VariantResults, judge
from tqconf.outcomes.errors import HarnessError
from tqconf.recipes.variants import FEATURES, Variant, in_words, search, smallest_failing, workarounds_of
from tqconf.servers.engines.base import Recipe


@dataclass(frozen=True)
class Isolation:
    """What the search has found out about a recipe that is wrong."""

    smallest_failing: list[list[str]]  # each has the settings that fail together
    fastest: dict[Variant, str]  # the fastest right variants, each with the features that it keeps
    speeds: dict[Variant, float]  # of the right variants, in tokens/s


def speed_of(results: VariantResults) -> float:
    return next(result.speeds["tokens/s"] for result in results.results if result.speeds)


def _conclude(recipe: Recipe, judged: dict[Variant, VariantResults]) -> Isolation:
    failures = [failure for results in judged.values() for failure in results.failures]
    if not any(results.passed for results in judged.values()) and all(one.symptom == "crash" for one in failures):
        raise HarnessError("no variant gave an answer, not even with an unquantized cache, so no setting is to blame")
    workarounds = workarounds_of(recipe)
    speeds = {variant: speed_of(results) for variant, results in judged.items() if not results.failures}
    features = [workaround.setting for workaround in workarounds if workaround.setting in FEATURES]
    fastest: dict[Variant, str] = {}
    for kept in (features, features[:1]):
        if keeping := [variant for variant in speeds if not any(workaround.setting in kept for workaround in variant)]:
            fastest.setdefault(max(keeping, key=speeds.__getitem__), " and ".join(kept))
    return Isolation(smallest_failing(workarounds, {variant: variant in speeds for variant in judged}), fastest, speeds)


def isolate(
    recipe: Recipe, arguments: list[str], logs: Path, show: Callable[[Variant, VariantResults], None]
) -> Isolation | None:
    """Return None if the recipe is right as it is. `show` gets each variant as soon as it has been judged."""
    judged: dict[Variant, VariantResults] = {}
    rounds = count(1)

    def serve(variants: list[Variant]) -> dict[Variant, bool]:
        title = f"round-{next(rounds)}"
        for variant, results in judge(
            title, [*arguments, "--tq-marked=ranks_variants"], variants, logs / title
        ).items():
            if results.why_inconclusive and not results.failures:
                raise HarnessError(f"{in_words(variant)} could not be judged: {results.why_inconclusive[0]}")
            show(variant, results)
            judged[variant] = results
        return {variant: not judged[variant].failures for variant in variants}

    if serve([()])[()]:
        return None
    list(search(workarounds_of(recipe), serve))
    return _conclude(recipe, judged)
