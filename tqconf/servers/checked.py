"""What `tqconf check` takes from a user's file: its flags and its model's shape, and nothing that could be run."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from reference_kernels.formats import PRESETS
from tqconf.core.environment import is_tuning
from tqconf.core.errors import BadInput
from tqconf.core.user_files import parse_json, read_text
from tqconf.servers.engines.base import Recipe
from tqconf.servers.launch_files.config_file import locate
from tqconf.servers.launch_files.launch import Launch
from tqconf.spec.deployment import Deployment
from tqconf.spec.models import model_config, text_config

ASSUMED_MODEL = "qwen3.6-27b"
_SAYS_WHERE = re.compile(r"HOST|PORT\b|_IP\b|ADDR|DIR|ROOT|PATH|HOME|FILE|URL|SERVER|DEVICE|IFNAME|API_KEY|_TOKEN$")
_NEEDS_THE_CHECKPOINT = ("quantization_config", "auto_map")


def _config_file(launch: Launch) -> Path | None:
    """Find the model's config.json in its folder, through a container's mounts, or in Hugging Face's cache."""
    model = str(launch.recipe.model)
    found = locate(launch.path, launch.server, f"{model}/config.json")
    if isinstance(found, Path):
        return found
    try:
        cached = try_to_load_from_cache(model, "config.json", revision=launch.recipe.flags.value("--revision"))
    except HFValidationError:  # it is a path, and no repository's name
        return None
    return Path(cached) if isinstance(cached, str) else None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = parse_json(read_text(path), str(path))
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config or not isinstance(text_config(config), dict):
        raise BadInput(f"{path} is no model's config, since it has no model_type")
    for part in (config, text_config(config)):
        for key in _NEEDS_THE_CHECKPOINT:
            part.pop(key, None)
    return config


def _shape_of(launch: Launch) -> tuple[dict[str, Any], str]:
    """Return the model's config, and a sentence on where it is from."""
    recipe = launch.recipe
    if path := _config_file(launch):
        return _read_config(path), f"its shape is from {path}"
    name = recipe.geometry or (recipe.canary.family.stands_for if recipe.canary else ASSUMED_MODEL)
    config = model_config(name)
    text_config(config).update(mtp_num_hidden_layers=1, num_nextn_predict_layers=1)  # in case the flags ask for MTP
    if recipe.geometry:
        return config, f"its config.json is not here, so its shape is that of {name} in the suite's table"
    return config, f"its config.json is not here, nor is it in the suite's table, so the shape of {name} is ASSUMED"


@dataclass(frozen=True)
class Checked:
    recipe: Recipe  # for the installed build
    model: dict[str, Any]
    model_source: str
    left_out: list[str]  # flags and variables that name code, files or other machines

    @classmethod
    def of(cls, launch: Launch) -> "Checked":
        given = launch.installed
        variables = {
            name: value for name, value in given.environment if is_tuning(name) and not _SAYS_WHERE.search(name)
        }
        recipe = replace(given.without_flags(given.engine.reaches_outside), environment=tuple(variables.items()))
        left_out = [name for name in given.flags.names if name not in recipe.flags]
        left_out += [name for name, _ in given.environment if name.startswith(("LD_", "PYTHON"))]
        return cls(recipe, *_shape_of(launch), left_out)

    def deployment(self, name: str, recipe: Recipe) -> Deployment:
        """Return what the kernel and engine cases get of the recipe, or of a change of it."""
        if recipe.settings.cache not in PRESETS:
            raise BadInput(f"{recipe.name} asks for none of TurboQuant's presets: {', '.join(PRESETS)}")
        return Deployment(name, str(recipe.settings.cache), tuple(recipe.flags.words), json.dumps(self.model))

    def on_canary(self, recipe: Recipe, gpus: int) -> Recipe:
        """Return what is served of the recipe, or of a change of it, on a machine with this many GPUs."""
        if recipe.settings.gpus > max(gpus, 1):
            recipe = replace(recipe.without_flags(".*-parallel-size"), untested=(*recipe.untested, "a second GPU"))
        return recipe.engine.on_canary(recipe)
