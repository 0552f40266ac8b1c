"""What `tqconf check` takes from a user's file: its flags, variables and model, and nothing that could be run."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tqconf.recipes.deployed_model import DeployedModel, find_model
from tqconf.recipes.launch_files.launch import Launch
from tqconf.recipes.which_build import has_our_plugin, is_inside_its_image
from tqconf.servers.engines.base import Recipe
from tqconf.spec.deployment import Deployment
from tqconf.spec.target import Target
from tqconf.text.secret_patterns import is_secret
from tqconf.text.tuning import is_tuning

BACKEND = "TQCONF_BACKEND"
# These say where to listen, log or keep files, or which GPU to take. which_build.py judges the last line.
_ONLY_SAYS_WHERE = re.compile(
    r"(?i).*(_HOST|_PORT|_IP|_ADDR|_URL|_ENDPOINT|IFNAME|_PROXY|VISIBLE_DEVICES)|CUDA_DEVICE_(ORDER|MEMORY_LIMIT.*)|HF_.*"
    r"|.*(CACHE|LOG|CONFIG|TMP|WORKSPACE)\w*_(DIR|ROOT|PATH|HOME|FILE|BASE)|LLAMA_CACHE|HOME|TMPDIR"
    r"|PATH|VIRTUAL_ENV|CONDA_.*"
)
_LOADS_CODE = re.compile(
    r"LD_.*|PYTHON(?!UNBUFFERED|HASHSEED|OPTIMIZE|DONTWRITEBYTECODE|FAULTHANDLER|IOENCODING|UTF8).*|CC|CXX|(BASH_)?ENV"
)
_STEERS_THE_SUITE = re.compile(r"PYTEST_.*|TQCONF_(?!BACKEND).*")


def _names_code(name: str, value: str) -> bool:
    return bool(_LOADS_CODE.fullmatch(name) or (is_tuning(name) and re.search(r"(^|[:=\s])[.~]*/", value)))


def _is_ours_too(name: str, value: str) -> bool:
    """Tell whether this process has the same value. A script may have put a list's folders before themselves."""
    return {*value.split(os.pathsep)} - {""} == {*os.environ.get(name, "").split(os.pathsep)} - {""}


def _can_be_given(name: str, value: str) -> bool:
    """Tell whether the build gets a variable. It gets all plain values, since a fork may read any name."""
    return not ("/" in value and not is_tuning(name)) and not _STEERS_THE_SUITE.fullmatch(name)


def variables_to_hide(launch: Launch) -> list[str]:
    """Return the variables of this process that tune a build, and that the file's server would not get."""
    tuning = [name for name in os.environ if is_tuning(name) and not _ONLY_SAYS_WHERE.fullmatch(name)]
    if is_inside_its_image(launch):  # they are the image's own
        return [] if has_our_plugin(launch) else [name for name in tuning if name == BACKEND]
    return [name for name in tuning if not launch.inherits(name) and not _names_code(name, os.environ[name])]


@dataclass(frozen=True)
class DeploymentInputs:
    launch: Launch
    recipe: Recipe  # for the installed build
    model: DeployedModel | None
    flags_not_given: list[str]  # they bring code or other machines
    variables_not_given: dict[str, str]  # they name code that this process does not have

    @classmethod
    def of(cls, launch: Launch, model_config: Path | None = None) -> "DeploymentInputs":
        given = launch.installed
        settings = {
            name: value
            for name, value in launch.variables.items()
            if not (
                _ONLY_SAYS_WHERE.fullmatch(name) or is_secret(name) or (name == BACKEND and not has_our_plugin(launch))
            )
        }
        code = {name: value for name, value in settings.items() if _names_code(name, value)}
        plain = {name: value for name, value in settings.items() if name not in code and _can_be_given(name, value)}
        recipe = replace(given.without_flags(given.engine.brings_code), environment=tuple(plain.items()))
        return cls(
            launch,
            recipe,
            find_model(launch, model_config),
            flags_not_given=[name for name in given.flags.names if name not in recipe.flags],
            variables_not_given={name: value for name, value in code.items() if not _is_ours_too(name, value)},
        )

    def deployment(self, name: str, recipe: Recipe, target: Target) -> Deployment:
        """Return what the kernel and engine cases get of the recipe, or of a change of it."""
        assert self.model
        flags, config = tuple(recipe.flags.words), json.dumps(self.model.config)
        model, cache = self.model, recipe.settings.cache or "auto"
        return Deployment(
            name, cache, flags, config, model.is_own, model.weight_bits, target.memory_bytes, model.weights, target.arch
        )

    def on_canary(self, recipe: Recipe, gpus: int) -> Recipe:
        """Return what is served of the recipe, or of a change of it, on a machine with this many GPUs."""
        recipe = recipe.without_flags(recipe.engine.reaches_outside)
        if recipe.settings.gpus > max(gpus, 1):
            recipe = recipe.without_flags(".*-parallel-size").with_untested("a second GPU")
        if requests := recipe.engine.default_requests:  # a canary would otherwise get only a few
            recipe = recipe.with_limit(recipe.engine.requests_flag, requests, "requests at once")
        return on_canary_like(self.model, recipe)


def on_canary_like(model: DeployedModel | None, recipe: Recipe) -> Recipe:
    """Return the recipe with the canary that has its model's family and heads, as far as those are known."""
    if model and model.is_own:
        recipe = replace(recipe, model=model.canary, geometry=None)
    return recipe.engine.on_canary(recipe)
