"""The search of `tqconf isolate`: which settings of a recipe to turn down together, and what the results show."""

from collections.abc import Mapping
from itertools import combinations

from tqconf.servers.engines.base import Fallback, Recipe

FEATURES = ("TurboQuant", "speculation")  # what people came for; the other settings only cost speed
Variant = tuple[Fallback, ...]


def fallbacks_of(recipe: Recipe) -> list[Fallback]:
    engine = recipe.engine
    fallbacks = [Fallback("TurboQuant", "an unquantized cache", engine.control)] if recipe.settings.cache else []
    if recipe.settings.speculation:
        fallbacks.append(Fallback("speculation", "no speculation", engine.without_speculation))
    return fallbacks + engine.fallbacks(recipe)


def applied(recipe: Recipe, variant: Variant) -> Recipe:
    for fallback in variant:
        recipe = fallback.apply(recipe)
    return recipe


def worth_trying(fallbacks: list[Fallback], size: int, right: Mapping[Variant, bool]) -> list[Variant]:
    """Return the variants of this size that hold no smaller one which is already known to be right."""
    cures = [set(variant) for variant in right if right[variant]]
    return [
        variant
        for variant in combinations(fallbacks, size)
        if len({fallback.setting for fallback in variant}) == size and not any(cure <= set(variant) for cure in cures)
    ]


def smallest_failing(fallbacks: list[Fallback], right: Mapping[Variant, bool]) -> list[list[str]]:
    """Return the settings that are still on in each of the most turned-down variants that fail."""

    def remaining(variant: Variant) -> list[str]:
        settings = {fallback.setting: fallback.setting for fallback in fallbacks}
        return list(filter(None, (settings | {fallback.setting: fallback.leaves for fallback in variant}).values()))

    def with_parts(settings: list[str]) -> set[str | None]:
        return {*settings, *(f.leaves for f in fallbacks if f.leaves and f.setting in settings)}

    failing = [remaining(variant) for variant in right if not right[variant]]
    return [one for one in failing if not any(with_parts(other) < with_parts(one) for other in failing)]
