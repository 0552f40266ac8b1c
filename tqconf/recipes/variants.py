"""The search of `tqconf check` and `isolate`: which settings of a recipe to turn down together."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

from tqconf.servers.engines.base import Recipe, Workaround, change_of_cache
from tqconf.spec.cache_types import CacheType, cache_types
from tqconf.spec.deployment import Limits
from tqconf.text.bad_input import BadInput

FEATURES = ("TurboQuant", "speculation")  # what people came for; the other settings only cost speed
UNCHANGED = "unchanged"
Variant = tuple[Workaround, ...]


def workarounds_of(recipe: Recipe) -> list[Workaround]:
    """Return the settings that can be turned down."""
    engine = recipe.engine
    workarounds = []
    if recipe.settings.cache:
        workarounds.append(Workaround("TurboQuant", "an unquantized cache", "most of the cache's room", engine.control))
    if recipe.settings.speculation:
        speed = "the speed of accepted drafts"
        workarounds.append(Workaround("speculation", "no speculation", speed, engine.without_speculation))
    return workarounds + engine.workarounds(recipe)


def cache_changes(recipe: Recipe) -> dict[CacheType, Workaround]:
    """Return the change to each of the engine's usual types of cache."""
    return {kind: change_of_cache(recipe, kind) for kind in cache_types(recipe.engine.owned_by)}


def name_of(variant: Variant) -> str:
    """Return a variant's name in case ids."""
    return "+".join(workaround.key for workaround in variant) or UNCHANGED


def in_words(variant: Variant) -> str:
    return " with ".join(workaround.name for workaround in variant) or "the recipe as it is"


def variant_named(recipe: Recipe, name: str) -> Variant:
    engine = recipe.engine
    numbers = map(int, re.findall(r"\d+", name))
    limits = [change for n in numbers for change in engine.with_limits(Limits(n, n, n))]
    changes = [
        *limits,
        *cache_changes(recipe).values(),
        *engine.ways_to_make_room(recipe),
        *engine.replacements(recipe),
    ]
    offered = {workaround.key: workaround for workaround in [*changes, *workarounds_of(recipe)]}
    keys = [] if name == UNCHANGED else name.split("+")
    if unknown := [key for key in keys if key not in offered]:
        raise BadInput(f"{recipe.name} has no change named {unknown[0]}: it has {', '.join(offered)}")
    return tuple(offered[key] for key in keys)


def applied(recipe: Recipe, variant: Variant) -> Recipe:
    for workaround in variant:
        recipe = workaround.apply(recipe)
    return recipe


def worth_trying(
    workarounds: Sequence[Workaround],
    right: Mapping[Variant, bool],
    may_help: Callable[[Variant], bool] = lambda variant: True,
) -> list[Variant]:
    """Return the smallest untried variants that may help, but none that gives up all that a right one does."""

    def given_up(variant: Variant) -> set[Workaround]:
        settings = {workaround.setting for workaround in variant}
        return {*variant, *(lesser for lesser in workarounds if lesser.leaves and lesser.setting in settings)}

    untried = [
        variant
        for size in range(1, len(workarounds) + 1)
        for variant in combinations(workarounds, size)
        if len({workaround.setting for workaround in variant}) == size and variant not in right and may_help(variant)
    ]
    lesser = [given_up(variant) for variant in (*untried, *(tried for tried in right if right[tried]))]
    return [variant for variant in untried if not any(other < given_up(variant) for other in lesser)]


def search(
    workarounds: Sequence[Workaround],
    judge: Callable[[list[Variant]], Mapping[Variant, bool]],
) -> Iterator[dict[Variant, bool]]:
    """Judge the smallest variants, then larger ones in place of the wrong ones. Yield all results after each round."""
    right: dict[Variant, bool] = {}
    while variants := worth_trying(workarounds, right):
        right |= judge(variants)
        yield right


def smallest_failing(workarounds: list[Workaround], right: Mapping[Variant, bool]) -> list[list[str]]:
    """Return the settings that are still on in each of the most turned-down variants that fail."""

    def remaining(variant: Variant) -> list[str]:
        settings = {workaround.setting: workaround.setting for workaround in workarounds}
        return list(
            filter(None, (settings | {workaround.setting: workaround.leaves for workaround in variant}).values())
        )

    def with_parts(settings: list[str]) -> set[str | None]:
        return {*settings, *(f.leaves for f in workarounds if f.leaves and f.setting in settings)}

    failing = [remaining(variant) for variant in right if not right[variant]]
    return [one for one in failing if not any(with_parts(other) < with_parts(one) for other in failing)]
