"""Decide which GPUs a recipe's server gets."""

from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.machine.gpus import VISIBLE, Gpu, all_gpus, named_gpus, visible_gpus
from tqconf.servers.containers import ContainerRun, starts_container
from tqconf.servers.engines.base import Recipe


def _asked_for(recipe: Recipe) -> list[Gpu]:
    """Return the GPUs that the recipe names, in its server's order. Empty unless the run may use all of them."""
    variables = dict(recipe.environment)
    if starts_container(recipe.launch):
        run = ContainerRun.of(recipe.launch)
        variables |= run.variables
        if run.gpu_names:
            given = sorted(named_gpus(run.gpu_names, all_gpus()), key=lambda gpu: gpu.index)
            asked = visible_gpus(variables, among=given)
        else:
            asked = visible_gpus(variables) if VISIBLE in variables else []
    else:
        asked = visible_gpus(USER_ENVIRONMENT | variables) if VISIBLE in variables else []
    allowed = {gpu.uuid for gpu in visible_gpus(USER_ENVIRONMENT)} if asked else set()
    return asked if all(gpu.uuid in allowed for gpu in asked) else []


def device_for(recipe: Recipe | None, device: str, arch: int | None) -> str:
    """Return the device that a run should choose: where the options leave that open, the recipe's own first GPU."""
    asked = _asked_for(recipe) if recipe and device == "auto" else []
    if not asked or arch not in (None, asked[0].arch):
        return device
    return f"cuda:{[gpu.uuid for gpu in visible_gpus(USER_ENVIRONMENT)].index(asked[0].uuid)}"


def gpus_of(recipe: Recipe, chosen: Gpu | None) -> list[Gpu]:
    """Return the server's GPUs, in the order in which it has to number them. The run's chosen GPU is among them."""
    if chosen is None:
        return []
    asked = _asked_for(recipe)
    if chosen.uuid in [gpu.uuid for gpu in asked[: recipe.settings.gpus]]:
        return asked
    takes_all = recipe.engine.spreads_over_all_gpus(recipe)
    if recipe.settings.gpus == 1 and not takes_all:
        return [chosen]
    visible = visible_gpus(USER_ENVIRONMENT)
    most_alike = sorted(visible, key=lambda gpu: (gpu.uuid != chosen.uuid, gpu.name != chosen.name, -gpu.free_bytes))
    return visible if takes_all else [gpu for gpu in visible if gpu in most_alike[: recipe.settings.gpus]]
