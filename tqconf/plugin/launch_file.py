"""The launch file of --tq-recipe or --tq-deployment: what is started of it, and what that leaves open."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.machine.gpus import Gpu
from tqconf.recipes import open_questions
from tqconf.recipes.deployed_model import DeployedModel, find_model
from tqconf.recipes.deployment_inputs import DeploymentInputs, on_canary_like, variables_to_hide
from tqconf.recipes.launch_files.launch import Launch
from tqconf.recipes.launch_files.supplied import as_options
from tqconf.recipes.open_questions import Commands
from tqconf.recipes.recipe_files import read_launch, recipe_to_start
from tqconf.report.model import OpenQuestion, Report
from tqconf.servers.engines.base import Recipe


def _commands(config: pytest.Config, file: str, arch: int | None) -> Commands:
    option = config.option
    values = {"--tq-model-config": option.tq_model_config, "--tq-gpu-memory": option.tq_gpu_memory}
    values["--tq-device"] = None if option.tq_device == "auto" else option.tq_device
    others = [*(["-m", f"sm{arch}"] if arch else []), *(f"{name}={value}" for name, value in values.items() if value)]
    others += as_options(option.tq_set)
    return Commands.of(file, option.tq_service, others, is_check=bool(option.tq_deployment), on_canary=option.tq_canary)


@dataclass(frozen=True)
class LaunchFile:
    launch: Launch
    recipe: Recipe  # that the suite starts. A deployment's is put on a canary later, once for each change of it.
    model: DeployedModel | None  # looked for only if something stands in for it
    inputs: DeploymentInputs | None  # with --tq-deployment
    commands: Commands
    why_cannot_run: list[OpenQuestion]

    @classmethod
    def of(cls, config: pytest.Config, arch: int | None) -> "LaunchFile | None":
        """Read the file. From here on, this process has no tuning variable that the file's server would not get."""
        option = config.option
        if not (file := option.tq_deployment or option.tq_recipe):
            return None
        commands = _commands(config, file, arch)
        typed = ["tqconf", *sys.argv[1:]] if sys.argv[1:2] == ["run"] else commands.same
        launch = read_launch(
            file,
            option.tq_service,
            option.tq_set,
            command=typed,
            option="--tq-service",
            to_start=bool(option.tq_recipe),
        )
        model_config = Path(option.tq_model_config).expanduser() if option.tq_model_config else None
        for name in variables_to_hide(launch):
            del os.environ[name]
            USER_ENVIRONMENT.pop(name, None)
        if option.tq_deployment:
            inputs = DeploymentInputs.of(launch, model_config)
            reasons = list(open_questions.why_it_cannot_be_checked(inputs, commands, is_changed=bool(option.tq_change)))
            return cls(launch, inputs.recipe, inputs.model, inputs, commands, reasons)
        recipe, model = recipe_to_start(launch), None
        if option.tq_canary or launch.recipe.canary:
            model = find_model(launch, model_config)
            recipe = on_canary_like(model, launch.recipe)
        return cls(launch, recipe, model, None, commands, [])

    def open_questions(self, report: Report, gpu: Gpu | None, arch: int | None) -> Iterator[OpenQuestion]:
        """Yield what the run that made this report has left open about the file."""
        yield from self.why_cannot_run
        if self.inputs:
            yield from open_questions.about_a_deployment(self.inputs, report.subject, self.commands)
        else:
            yield from open_questions.about_a_recipe(self.launch, report.subject, self.commands)
        if self.why_cannot_run:
            return
        served = self.inputs.on_canary(self.recipe, self.recipe.settings.gpus) if self.inputs else self.recipe
        if served.canary:
            yield from open_questions.about_its_files(self.launch, self.commands)
        if self.inputs and served.launch:
            yield from open_questions.about_loading(self.recipe, self.commands)
        if self.inputs and self.model and not served.launch:  # the kernel and engine layers have its model's shape
            is_named = bool(arch or gpu)
            yield from open_questions.faults_not_looked_for(
                self.recipe, self.model, report.results, is_named, self.commands
            )
        elif served.canary:
            if self.model is None:
                yield open_questions.unknown_model(self.launch, self.commands)
            yield from open_questions.about_the_canary(self.launch.recipe, served, self.model, self.commands)
        if served.launch:
            yield from open_questions.about_the_gpu(served, gpu, bool(arch), self.commands)
