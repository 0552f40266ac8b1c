"""Fit a recipe's command to this machine."""

import shutil
from dataclasses import dataclass, replace

from tqconf.machine.gpus import GIB, Gpu, showing_only
from tqconf.outcomes.errors import HarnessError
from tqconf.servers.containers import in_container, starts_container
from tqconf.servers.engines.base import Recipe
from tqconf.servers.placement import gpus_of
from tqconf.servers.ports import HOST
from tqconf.servers.process import Command
from tqconf.servers.recipe_secrets import remember_secrets

SPARE_BYTES = 4 * GIB  # with less than this available, a machine with unified memory is about to freeze


@dataclass(frozen=True)
class Launcher:
    gpu: Gpu | None

    @property
    def boots_side_by_side(self) -> bool:
        return not (self.gpu and self.gpu.unified)

    def command(self, recipe: Recipe, port: int) -> Command:
        remember_secrets(recipe)
        variables = dict(recipe.environment)
        if recipe.launch and shutil.which(recipe.launch[0], path=variables.get("PATH")) is None:
            raise HarnessError(f"{recipe.name} launches {recipe.launch[0]}, which is not an installed program")
        engine = recipe.engine
        gpus = gpus_of(recipe, self.gpu)
        variables |= showing_only(gpus, by_uuid=engine.takes_uuids)
        command = engine.command(engine.on_gpu(recipe, self.gpu), HOST, port, self.gpu)
        if starts_container(recipe.launch):
            command = in_container(command, recipe.launch, list(variables), gpus, by_uuid=engine.takes_uuids)
        spare_bytes = SPARE_BYTES if self.gpu and self.gpu.unified else 0
        return replace(command, variables={**variables, **command.variables}, spare_bytes=spare_bytes)
