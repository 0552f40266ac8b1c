"""A real `VllmConfig` from a model's shape, with no weights or tokenizer."""

import copy
import json
import tempfile
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from tqconf.outcomes import UnknownModel, describe

# vLLM inspects a model class in a subprocess, which costs a second import of vLLM and has no emulated card.
registry._run_in_subprocess = lambda function: function()

_scratch = tempfile.TemporaryDirectory(prefix="tqconf-configs-")


@cache
def _model_folder(config_json: str) -> str:
    folder = tempfile.mkdtemp(dir=_scratch.name)
    Path(folder, "config.json").write_text(config_json)
    return folder


def _stand_in_for_remote_code(model_type: str) -> None:
    """A checkpoint brings its config class if transformers has none. These configs borrow vLLM's copy of it."""
    module = f"vllm.transformers_utils.configs.{model_type}"
    if model_type not in CONFIG_MAPPING and model_type not in _CONFIG_REGISTRY and find_spec(module):
        for candidate in vars(import_module(module)).values():
            if getattr(candidate, "model_type", None) == model_type:
                AutoConfig.register(model_type, candidate)


def engine_config(
    model: dict[str, Any], preset: str | None, speculation: str | None, drafts: int, **arguments: Any
) -> Any:
    """A config that cannot be built without TurboQuant either says nothing about TurboQuant."""
    _stand_in_for_remote_code(model["model_type"])
    if speculation:
        lookup = {"prompt_lookup_max": 3} if speculation == "ngram" else {}
        arguments["speculative_config"] = {"method": speculation, "num_speculative_tokens": drafts, **lookup}
    arguments |= {"model": _model_folder(json.dumps(model)), "skip_tokenizer_init": True, "language_model_only": True}

    def build(cache_dtype: str) -> Any:
        return EngineArgs(kv_cache_dtype=cache_dtype, **copy.deepcopy(arguments)).create_engine_config()

    def control() -> Any:
        try:
            return build("auto")
        except Exception as error:
            raise UnknownModel(f"vLLM cannot configure the model even without TurboQuant: {describe(error)}") from error

    if preset is None:
        return control()
    try:
        return build(f"turboquant_{preset}")
    except Exception:
        control()
        raise


def runner_module(config: Any) -> ModuleType:
    """The module of the model runner that this build picks for this config."""
    first, second = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"
    if not find_spec(first):
        return import_module(second)
    use_second = config.use_v2_model_runner if hasattr(config, "use_v2_model_runner") else envs.VLLM_USE_V2_MODEL_RUNNER
    return import_module(second if use_second else first)
