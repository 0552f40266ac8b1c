"""A real `VllmConfig` from a model's shape, with no weights or tokenizer."""

import copy
import dataclasses
import json
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

from transformers import CONFIG_MAPPING, AutoConfig
from vllm import envs
from vllm.config import CacheConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.usage.usage_lib import UsageContext

from tqconf.outcomes.errors import UnknownModel
from tqconf.spec.cache_types import vllm_cache_dtype
from tqconf.subjects.vllm.drafters import drafter_model, method_of

# vLLM inspects a model class in a subprocess, which costs a second import of vLLM and has no emulated GPU.
registry._run_in_subprocess = lambda function: function()

_scratch = tempfile.TemporaryDirectory(prefix="tqconf-configs-")


@cache
def _model_folder(config_json: str) -> str:
    folder = tempfile.mkdtemp(dir=_scratch.name)
    Path(folder, "config.json").write_text(config_json)
    return folder


def _stand_in_for_remote_code(model_type: str) -> None:
    """Register vLLM's copy of a config class that transformers lacks, and that a checkpoint would bring."""
    module = f"vllm.transformers_utils.configs.{model_type}"
    if model_type not in CONFIG_MAPPING and model_type not in _CONFIG_REGISTRY and find_spec(module):
        for candidate in vars(import_module(module)).values():
            if getattr(candidate, "model_type", None) == model_type:
                AutoConfig.register(model_type, candidate)


def _for_a_shape(model: dict[str, Any]) -> dict[str, Any]:
    return {"model": _model_folder(json.dumps(model)), "skip_tokenizer_init": True, "language_model_only": True}


def engine_config(
    model: dict[str, Any],
    preset: str | None,
    speculation: str | None,
    drafts: int,
    *,
    drafter_options: dict[str, Any] | None = None,
    as_a_server: bool = False,
    **arguments: Any,
) -> Any:
    """Build vLLM's config for a model. If that fails with an unquantized cache too, raise UnknownModel.

    A server has other defaults for its batch sizes than an engine that a program starts.
    """
    _stand_in_for_remote_code(model["model_type"])
    if speculation:
        drafter: dict[str, Any] = {"method": method_of(speculation), "num_speculative_tokens": drafts}
        if speculation == "ngram":
            drafter["prompt_lookup_max"] = 3
        if own_model := drafter_model(speculation, model):
            drafter["model"] = _model_folder(json.dumps(own_model))
        arguments["speculative_config"] = drafter | (drafter_options or {})
    usage = UsageContext.OPENAI_API_SERVER if as_a_server else None
    arguments = _for_a_shape(model) | arguments

    def build(cache_dtype: str) -> Any:
        try:
            return EngineArgs(kv_cache_dtype=cache_dtype, **copy.deepcopy(arguments)).create_engine_config(usage)
        except Exception as error:
            return error

    config = build(vllm_cache_dtype(preset))
    if isinstance(config, Exception):
        if isinstance(unquantized := build("auto"), Exception):
            raise UnknownModel(f"{unquantized}; that is with an unquantized cache too") from unquantized
        raise config
    return config


def takes_model(model: dict[str, Any], **arguments: Any) -> bool:
    """Tell whether the model's part of the config can be built. That reads no file of the checkpoint."""
    with suppress(ValueError, KeyError):
        return bool(EngineArgs(**_for_a_shape(model), **arguments).create_model_config())
    return False


def cache_flag_choices() -> list[tuple[str, object]]:
    """Return each value but the default of the cache's switches, and of its flags that offer a list of values."""
    flags = {field.name for field in dataclasses.fields(EngineArgs)}
    choices: list[tuple[str, object]] = []
    for field in dataclasses.fields(CacheConfig):
        listed = get_args(field.type) if get_origin(field.type) is Literal else ()
        values = (True, False) if field.type in (bool, bool | None) else listed
        choices += [(field.name, value) for value in values if field.name in flags and value != field.default]
    return choices


def runner_module(config: Any) -> ModuleType:
    """Import the module of the model runner that this build picks for this config."""
    v1, v2 = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"
    if not find_spec(v1):
        return import_module(v2)
    use_v2 = config.use_v2_model_runner if hasattr(config, "use_v2_model_runner") else envs.VLLM_USE_V2_MODEL_RUNNER
    return import_module(v2 if use_v2 else v1)
