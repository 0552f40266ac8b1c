"""The settings of a recipe that can be turned down, and the order in which to try that."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from tqconf.recipes.recipe import Recipe
from tqconf.recipes.vllm import COMPILATION, VllmRecipe

FEATURES = ("TurboQuant", "speculation")  # what people came for; the other settings only cost speed


@dataclass(frozen=True)
class Step:
    """One setting, turned down."""

    setting: str
    name: str
    apply: Callable[[Any], Recipe] = field(compare=False)
    leaves: str | None = None  # what remains of the setting


Variant = tuple[Step, ...]


def _switch_off(setting: str, feature: str) -> Step:
    return Step(setting, f"--no-{feature}", lambda recipe: recipe.without(f"--{feature}").with_flags(f"--no-{feature}"))


def steps_of(recipe: Recipe) -> list[Step]:
    steps = [Step("TurboQuant", "an unquantized cache", lambda r: r.control())] if recipe.cache else []
    if recipe.speculation:
        steps.append(Step("speculation", "no speculation", lambda r: r.without_speculation()))
    if isinstance(recipe, VllmRecipe):
        if recipe.graphs.startswith("FULL"):
            name = "-cc.cudagraph_mode=PIECEWISE"
            steps.append(
                Step(
                    "graphs", name, lambda r: r.with_config(COMPILATION, cudagraph_mode="PIECEWISE"), "piecewise graphs"
                )
            )
        if recipe.graphs != "NONE":
            steps.append(Step("graphs", "--enforce-eager", lambda r: r.with_flags("--enforce-eager")))
        for setting, feature in {
            "async scheduling": "async-scheduling",
            "prefix cache": "enable-prefix-caching",
        }.items():
            if not recipe.switched_off(feature):
                steps.append(_switch_off(setting, feature))
    return steps


def applied(recipe: Recipe, variant: Variant) -> Recipe:
    for step in variant:
        recipe = step.apply(recipe)
    return recipe


def worth_trying(steps: Iterable[Step], size: int, right: Mapping[Variant, bool]) -> list[Variant]:
    """Those of this size in which no smaller variant already cures the fault."""
    cures = [set(variant) for variant, cured in right.items() if cured]
    return [
        variant
        for variant in combinations(steps, size)
        if len({step.setting for step in variant}) == size and not any(cure <= set(variant) for cure in cures)
    ]


def smallest_failing(steps: list[Step], right: Mapping[Variant, bool]) -> list[list[str]]:
    """What is still on in the most turned-down variants that fail."""

    def remaining(variant: Variant) -> list[str]:
        turned = {step.setting: step.leaves for step in variant}
        return list(filter(None, (turned.get(setting, setting) for setting in dict.fromkeys(s.setting for s in steps))))

    def extent(settings: list[str]) -> set[str]:
        return set(settings) | ({"piecewise graphs"} if "graphs" in settings else set())

    failing = [remaining(variant) for variant, cured in right.items() if not cured]
    return [one for one in failing if not any(extent(other) < extent(one) for other in failing)]
