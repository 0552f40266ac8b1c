"""Find all that a run of a user's launch file assumes, drops or leaves unjudged. Any of it rules out a pass."""

import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

from reference_kernels.formats import PRESETS
from tqconf.machine.gpus import Gpu, visible_gpus
from tqconf.recipes.deployed_model import DeployedModel
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.hami import check_hami
from tqconf.recipes.launch_files.launch import Launch
from tqconf.recipes.start_checks import lacking_resources, missing_files, why_it_does_not_load
from tqconf.recipes.which_build import command_in_image, questions_about_the_build
from tqconf.report.model import DOES_NOT_START, OpenQuestion, Result, shows_quantization
from tqconf.servers.engines.base import Recipe
from tqconf.servers.launcher import Launcher
from tqconf.servers.ports import reserve_port
from tqconf.spec.catalog import Fault, faults


@dataclass(frozen=True)
class Commands:
    """The commands that settle a question about a launch file."""

    same: list[str]  # the user's own
    real_model: str  # serves the file as it is
    real_command: str  # serves it on a canary

    @classmethod
    def of(cls, file: str, service: str | None, options: list[str], *, is_check: bool, on_canary: bool) -> "Commands":
        serve = ["tqconf", "run", f"--tq-recipe={file}", *([f"--tq-service={service}"] if service else [])]
        check = ["tqconf", "check", file, *(["--service", service] if service else []), "--"]
        same = check if is_check else [*serve, *(["--tq-canary"] if on_canary else [])]
        serve += [word for word in options if word.startswith("--tq-set=")]
        return cls([*same, *options], shlex.join(serve), shlex.join([*serve, "--tq-canary"]))

    def on_a_gpu(self) -> str:
        return "on its GPU, " + shlex.join(word for word in self.same if word != "--tq-device=cpu")


def unknown_model(launch: Launch, commands: Commands) -> OpenQuestion:
    name = launch.recipe.engine.model_name(launch.recipe) or "the model"
    found = f"The shape of {name} is not known: its config.json was found neither on disk nor on the Hub."
    return OpenQuestion(found, f"{shlex.join(commands.same)} --tq-model-config=PATH/TO/config.json")


def why_it_cannot_be_checked(
    inputs: DeploymentInputs, commands: Commands, *, is_changed: bool = False
) -> Iterator[OpenQuestion]:
    """Yield what keeps every case of `tqconf check` from running, on the file as it is or on changes of it."""
    recipe = inputs.recipe
    cache, engine = recipe.settings.cache, recipe.engine
    again = shlex.join(commands.same)
    unknown = ", ".join(engine.unknown_flags(recipe))
    if not engine.installed_launch:
        yield OpenQuestion(f"`tqconf check` cannot judge {type(engine).__name__}.", commands.real_model)
    elif recipe.launch and not shutil.which(recipe.launch[0]):
        yield OpenQuestion(f"{recipe.launch[0]} is not on your PATH.", commands.real_command)
    elif recipe.launch == engine.installed_launch and engine.package and not find_spec(engine.package):
        yield OpenQuestion(
            f"This environment's Python has no {engine.package}.", f"install the suite beside it, and there: {again}"
        )
    elif recipe.launch and unknown:
        step = f"if the file is for another {recipe.launch[0]}, put that first on your PATH: {again}"
        yield OpenQuestion(f"The installed {recipe.launch[0]} would not start with {unknown}.", step)
    elif cache is None and not is_changed:
        might = f" Any of {unknown} might set one." if unknown else ""
        step = f"choose {engine.cache_flags[0]} with the help of --compare, add it, and then: {again}"
        yield OpenQuestion(f"No known flag asks for a quantized cache.{might}", step)
    elif inputs.model is None:
        yield unknown_model(inputs.launch, commands)


def about_a_deployment(
    inputs: DeploymentInputs, subject: Mapping[str, str], commands: Commands
) -> Iterator[OpenQuestion]:
    """Yield what `tqconf check` leaves open by running the installed build in place of the file."""
    launch, recipe = inputs.launch, inputs.recipe
    in_image = command_in_image(launch, commands.same, inputs.variables_not_given)
    in_image = in_image if recipe.engine.package else commands.real_command
    yield from launch.open_questions
    yield from questions_about_the_build(launch, recipe, subject, shlex.join(commands.same), in_image)
    if variables := inputs.variables_not_given:
        found = (
            f"{', '.join(variables)} can bring other code into the build, and the build did not get the file's value."
        )
        on_host = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *commands.same])
        yield OpenQuestion(found, in_image if launch.server.container else on_host, about_the_subject=True)
    if flags := inputs.flags_not_given:
        found = f"The build was not given {', '.join(flags)}, since a check runs no code or machine that a file names."
        yield OpenQuestion(found, commands.real_command, about_the_subject=True)
    if flags := recipe.engine.unexercised_flags(recipe):
        yield OpenQuestion(f"Only the real server shows what {', '.join(flags)} does.", commands.real_model)
    if drafter := recipe.engine.own_drafter(recipe):
        found = f"A stand-in took the place of the draft model {drafter}, whose shape and weights were not judged."
        yield OpenQuestion(found, commands.real_model)
    yield from (OpenQuestion(found, step) for found, step in lacking_resources(launch))
    for level, text in [*check_hami(launch.variables), *recipe.engine.lint(recipe)]:
        if level == "problem":
            yield OpenQuestion(f"The file has a mistake: {text}.", f"correct it, and then: {shlex.join(commands.same)}")


def about_a_recipe(launch: Launch, subject: Mapping[str, str], commands: Commands) -> Iterator[OpenQuestion]:
    """Yield what a run leaves open by starting only the server of a file."""
    yield from launch.open_questions
    yield from questions_about_the_build(launch, None, subject, shlex.join(commands.same), commands.real_model)


def about_the_canary(
    given: Recipe, served: Recipe, model: DeployedModel | None, commands: Commands
) -> Iterator[OpenQuestion]:
    """Yield what a canary cannot stand for, where no other layer has the recipe's settings."""
    if given.settings.speculation and not served.settings.speculation:
        found = f"The canary has no drafter for {given.settings.speculation}, so it was served without speculation."
        yield OpenQuestion(found, commands.real_model)
    engine = given.engine
    changes = [name for name in given.flags.names if re.fullmatch(engine.changes_the_model, name.partition(".")[0])]
    if changes:
        yield OpenQuestion(
            f"The canary was served without {', '.join(changes)}, which changes the model.", commands.real_model
        )
    if model and served.canary and (differences := model.unlike(served.canary)):
        found = f"The model's attention has {', '.join(differences)}, and no canary's does."
        yield OpenQuestion(found, commands.real_model)


def about_its_files(launch: Launch, commands: Commands) -> Iterator[OpenQuestion]:
    """Yield the files that the real server needs and will not find. Its stand-in does without them."""
    for flag in missing_files(launch):
        yield OpenQuestion(
            f"The server will not find {flag}.", f"correct that path, and then: {shlex.join(commands.same)}"
        )


def about_loading(recipe: Recipe, commands: Commands) -> Iterator[OpenQuestion]:
    """Yield a question if the model's own files are here, and the build does not load them."""
    if (trial := recipe.engine.for_a_trial_load(recipe)) and (why := why_it_does_not_load(trial)):
        yield OpenQuestion(f"With its real files, the server did not start on the CPU: {why}", commands.real_model)


def about_the_gpu(recipe: Recipe, gpu: Gpu | None, names_a_target: bool, commands: Commands) -> Iterator[OpenQuestion]:
    """Yield a question if a server that is meant for a GPU is served without one."""
    asks = recipe.engine.asks_for_a_gpu(recipe)
    found = "No GPU kernel ran: the server is meant for a GPU, and"
    if gpu is None:
        if asks or names_a_target or (asks is None and visible_gpus()):
            yield OpenQuestion(f"{found} it was served on the CPU.", commands.on_a_gpu(), about_the_subject=True)
    elif asks is False:
        if names_a_target:
            yield OpenQuestion(
                "No GPU kernel ran, since the flags keep the server off the GPU.", "drop the architecture from -m"
            )
    elif not recipe.engine.finds_a_gpu(lambda: Launcher(gpu).command(recipe, reserve_port())):
        step = f"with a build for CUDA, {shlex.join(commands.same)}"
        yield OpenQuestion(f"{found} this build finds none.", step, about_the_subject=True)


def faults_not_looked_for(
    recipe: Recipe, model: DeployedModel, results: Sequence[Result], names_a_target: bool, commands: Commands
) -> Iterator[OpenQuestion]:
    """Yield the faults that the settings may reach, and that take a server or another GPU to be seen."""
    if any(result.symptom == DOES_NOT_START for result in results):
        return
    if recipe.settings.cache not in PRESETS:
        if not shows_quantization(results):
            found = f"No kernel of {recipe.settings.cache} was seen to work: only TurboQuant's can be emulated."
            yield OpenQuestion(found, commands.on_a_gpu())
        return
    met = recipe.engine.conditions(replace(recipe, model=model.canary, geometry=None))
    ran = {result.function for result in results if result.outcome != "skipped"}

    def is_reached(fault: Fault) -> bool:
        is_possible = fault.can_be_in(recipe.engine.owned_by) and fault.seen_as and fault.only_with
        return bool(is_possible) and all(met.get(condition) for condition in fault.only_with)

    for fault in filter(is_reached, faults().values()):
        case = f"suites/{fault.case}".partition("[")[0]
        if fault.target and not names_a_target:
            found = f"No GPU was named or seen, and on {fault.target} these settings reach {fault.slug}."
            yield OpenQuestion(found, f"name your GPU, as in: {shlex.join(commands.same)} -m {fault.target}")
        elif case.startswith("suites/e2e/") and case not in ran:
            found = f"These settings reach {fault.slug}, which only a real server shows. {fault.users_see}"
            yield OpenQuestion(found, commands.on_a_gpu())
