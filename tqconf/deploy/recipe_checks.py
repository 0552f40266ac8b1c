"""What can be said against a launch file without starting it."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from reference_kernels.formats import PRESETS
from tqconf.machine.gpus import Gpu
from tqconf.recipes.launch_files.launch import Launch
from tqconf.servers.containers import starts_container
from tqconf.servers.engines.base import Recipe, Remark
from tqconf.spec.catalog import faults


def check_recipe(recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
    model = str(recipe.model)
    if model.startswith(("/", ".")) and not starts_container(recipe.launch) and not Path(model).exists():
        yield "problem", f"there is no model at {model}"
    if recipe.settings.cache is None and (unknown := recipe.engine.unknown_flags(recipe)):
        yield "warning", f"its cache type is not known: no known flag sets one, but {', '.join(unknown)} might"
    elif recipe.settings.cache is None:
        yield "problem", "it does not ask for a quantized cache"
    yield from recipe.engine.lint(recipe)
    yield from recipe.engine.lint_on(recipe, gpus)


def check_conditions(recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
    """Name TurboQuant's known faults that the recipe can reach. Only a run can tell whether a build has them."""
    met = {name for name, is_met in recipe.engine.conditions(recipe).items() if is_met}
    targets = {None, *(f"sm{gpu.arch}" for gpu in gpus)}
    reached: dict[tuple[str, ...], list[str]] = {}
    for fault in faults().values() if recipe.settings.cache in PRESETS else ():
        is_possible = fault.can_be_in(recipe.engine.owned_by) and (fault.target in targets or not gpus)
        if is_possible and not fault.any_cache and fault.only_with and met.issuperset(fault.only_with):
            reached.setdefault(fault.only_with, []).append(fault.slug + (f" on {fault.target}" if fault.target else ""))
    for conditions in sorted(reached, key=len, reverse=True):
        yield "warning", f"with {' and '.join(conditions)}, it can reach {', '.join(reached[conditions])}"


def check_launch(launch: Launch, gpus: list[Gpu], check_command: str) -> Iterator[Remark]:
    recipe = launch.recipe
    if recipe.canary:
        recipe = recipe.engine.on_canary(recipe)
    yield "ok", _summary(launch)
    yield from (("warning", note) for note in launch.notes)
    yield from (("warning", question.found) for question in launch.open_questions)
    if launch.setup:
        yield "warning", f"these run before the server, and may change its build: {'; '.join(launch.setup)}"
    is_run_here = launch.format in ("script", "recipe")
    if recipe.launch and is_run_here and not shutil.which(recipe.launch[0]):
        yield "problem", f"{recipe.launch[0]} is not an installed program"
    mistakes = list(check_recipe(replace(recipe, environment=tuple(launch.variables.items())), gpus))
    risks = list(check_conditions(recipe, gpus))
    yield from mistakes + risks
    if risks:
        yield "warning", f"to learn whether your build has these known faults, run: {check_command}"
    elif not mistakes:
        yield "ok", "no mistake found"


def _summary(launch: Launch) -> str:
    settings = launch.recipe.settings
    parts = [
        launch.recipe.arguments[0],
        f"cache {settings.cache}" if settings.cache else None,
        f"{settings.speculation} speculation" if settings.speculation else "no speculation",
        f"{settings.gpus} GPUs" if settings.gpus > 1 else None,
        f"in the image {launch.image}" if launch.image else None,
    ]
    return "read as " + ", ".join(filter(None, parts))
