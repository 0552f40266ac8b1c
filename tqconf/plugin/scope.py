"""Say what a run is of: its subject, machine and scope, as far as the options tell."""

import platform
import shlex
from contextlib import suppress
from importlib import metadata

import pytest

from tqconf import __version__
from tqconf.machine.environment import tuning_variables
from tqconf.plugin.case_folders import CASE_FOLDERS
from tqconf.plugin.options import RunOptions
from tqconf.plugin.state import Run
from tqconf.recipes.launch_files.recipe_yaml import DEFAULT_LAUNCH
from tqconf.report.identity import identity_of
from tqconf.report.model import Report, Scope
from tqconf.servers.engines.base import Recipe
from tqconf.spec.needs import Need
from tqconf.text.redaction import redact_settings

_REPEATED = (
    "seed",
    "recipe",
    "deployment",
    "service",
    "model_config",
    "gpu_memory",
    "canary",
    "server",
    "control",
    "may_crash",
    "assume_quantized",
    "floors",
    "text",
)  # in a rerun
_SELECTING = {"-m": "markexpr", "-k": "keyword", "--deselect": "deselect"}
_DROPPING_UNSEEN = {"--lf": "lf", "--sw": "stepwise", "--ignore": "ignore", "--ignore-glob": "ignore_glob"}


def _spelled(config: pytest.Config, options: dict[str, str]) -> list[str]:
    values = {flag: config.getoption(name, None) for flag, name in options.items()}
    return [
        flag if value is True else f"{flag} {value if isinstance(value, str) else ' '.join(value)}"
        for flag, value in values.items()
        if value
    ]


def empty_report(config: pytest.Config, options: RunOptions) -> Report:
    """Return what can be said of a run before any GPU or server is looked for."""
    option = config.option
    rerun = [f"--tq-subject={options.subject}"] if not (option.tq_server or options.file) else []
    rerun += [f"--tq-change={change}" for change in option.tq_change]
    rerun += [f"--tq-set={setting}" for setting in option.tq_set]
    for name in _REPEATED:
        if value := config.getoption(f"tq_{name}"):
            rerun.append(f"--tq-{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    scope = Scope(
        target=None,
        emulated=False,
        selection=" ".join(_spelled(config, _SELECTING | _DROPPING_UNSEEN)),
        seed=option.tq_seed,
        rerun_options=[*rerun, "-m", f"sm{options.arch}"] if options.arch else rerun,
        paths=config.stash[CASE_FOLDERS].named,
        own_folders=config.stash[CASE_FOLDERS].as_typed(),
        narrowed_by=[words.split()[0] for words in _spelled(config, _DROPPING_UNSEEN)],
    )
    subject = {"name": options.subject} | ({"url": option.tq_server} if option.tq_server else {})
    environment = {"suite": __version__, "python": platform.python_version(), "machine": platform.machine()}
    for package in ("torch", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            environment[package] = metadata.version(package)
    environment |= redact_settings(tuning_variables())
    if recipe := options.recipe:
        scope.recipe = recipe.name
        if not option.tq_deployment:  # whose cases have its settings, so that it reaches whatever they find
            scope.ruled_out = [condition for condition, met in recipe.engine.conditions(recipe).items() if not met]
        scope.untested = list(recipe.untested)
        subject["command"] = shlex.join([*(recipe.launch or DEFAULT_LAUNCH.split()), *recipe.arguments])
        environment |= redact_settings(dict(recipe.environment))
    return Report(subject, scope, environment)


def add_target(report: Report, run: Run, options: RunOptions, device: str) -> None:
    """Add where the run takes place. An architecture is named only if its GPU is seen or emulated."""
    target = run.target
    scope = report.scope
    scope.emulated = target.emulated
    if scope.emulated or target.gpu:
        scope.target = f"sm{target.arch}"
    if target.gpu:
        report.environment |= {"gpu": target.gpu.name, "driver": target.gpu.driver}
    if Need.HTTP_SERVER in target.kind.meets:
        recipes = [server.source for server in run.servers if isinstance(server.source, Recipe)]
        untested = [part for recipe in recipes for part in recipe.engine.on_gpu(recipe, target.gpu).untested]
        scope.untested = list(dict.fromkeys(scope.untested + untested))
    if scope.emulated or device != "auto":
        scope.rerun_options.append(f"--tq-device={'cpu' if scope.emulated else device}")
    if recipe := options.recipe:
        scope.made_for = identity_of(target.subject, scope.target, recipe.arguments, dict(recipe.environment))
    else:
        scope.made_for = identity_of(
            target.subject, scope.target, [] if target.kind.adapter else [run.servers[0].floor_name], {}
        )
