"""Give a deployment's flags to the build's own argument parser, and to the checks that `vllm serve` makes next."""

import re
from argparse import ArgumentParser, Namespace
from copy import copy
from functools import cache
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tqconf.spec.deployment import DoesNotStart

# These are about files, the tokenizer and logs. The parser sees them, and the stand-in for the model does not.
_GROUPS_ABOUT_FILES = ("Load", "Logging", "Observability")
_ABOUT_FILES = re.compile(
    r"model|.*tokenizer.*|.*revision|trust_remote_code|hf_token|hf_config_path|config_format|generation_config"
    r"|reasoning_.*|structured_outputs_config|served_model_name|.*_events_config|profiler_config|master_.*|device_ids|numa_.*"
)
# These are for a whole model, and mean nothing to a few attention layers. Every other flag reaches those, a fork's too.
_GROUPS_OF_A_WHOLE_MODEL = ("Model", "Parallel", "Offload", "MultiModal", "LoRA", "StructuredOutputs")
_ALSO_FOR_LAYERS = ("dtype", "enforce_eager", "max_model_len", "disable_sliding_window", "disable_cascade_attn")
_SIZES_THE_CACHE = re.compile(
    r"kv_cache_memory_bytes|num_gpu_blocks_override|gpu_memory_utilization|enable_extensible_kv_cache|kv_offloading_.*"
)


def _refuse(message: str) -> NoReturn:
    raise DoesNotStart(f"the build does not take the flags: {message}")


@cache
def _parser() -> ArgumentParser:
    parser: ArgumentParser = serve.make_arg_parser(FlexibleArgumentParser())
    parser.error = _refuse  # type: ignore[method-assign]
    return parser


def _names_in(groups: tuple[str, ...]) -> set[str]:
    named = [group for group in _parser()._action_groups if str(group.title).startswith(groups)]
    return {action.dest for group in named for action in group._group_actions}


def _check_like_the_server(given: Namespace) -> None:
    """Run the frontend's own checks, such as that of the tool parser. Releases keep them in several places."""
    checked = copy(given)
    checked.chat_template = None  # a file that need not be on this machine
    checked.structured_outputs_config = copy(given.structured_outputs_config)
    checked.structured_outputs_config.reasoning_parser = given.reasoning_parser or ""
    first = serve.validate_parsed_serve_args
    beside = first.__globals__ | serve.run_server.__globals__
    try:
        first(checked)
        if later := beside.get("validate_api_server_args"):
            later(checked)
    except (KeyError, TypeError, ValueError) as error:
        _refuse(str(error.args[0]))


def engine_arguments(flags: tuple[str, ...]) -> dict[str, Any]:
    """Return what a server's flags give its engine, as arguments of `EngineArgs`. Raise if the build refuses them."""
    given, defaults = (_parser().parse_args(list(words)) for words in (flags, ()))
    _check_like_the_server(given)
    about_files = _names_in(_GROUPS_ABOUT_FILES)
    return {
        name: value
        for name, value in vars(given).items()
        if name in EngineArgs.__dataclass_fields__ and value != getattr(defaults, name)
        if name != "kv_cache_dtype" and name not in about_files and not _ABOUT_FILES.fullmatch(name)
    }


def layer_arguments(flags: tuple[str, ...]) -> dict[str, Any]:
    """Return those of the engine's arguments that can bear on an attention layer."""
    whole_model = _names_in(_GROUPS_OF_A_WHOLE_MODEL) - set(_ALSO_FOR_LAYERS)
    arguments = engine_arguments(flags).items()
    return {name: value for name, value in arguments if not (name in whole_model or _SIZES_THE_CACHE.fullmatch(name))}
