"""What the build's own argument parser and configuration make of a deployment's flags."""

import json
from argparse import ArgumentParser
from functools import cache
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tqconf.core.errors import Inconclusive
from tqconf.spec.deployment import Deployment, EffectiveSettings
from tqconf.spec.models import text_config
from tqconf.subjects.vllm.config import engine_config

# The groups of `vllm serve --help` that bear on attention, and the flags of other groups that do.
_GROUPS = ("Attention", "Cache", "Scheduler", "Compilation", "Mamba", "Kernel")
_FLAGS = (
    *("dtype", "enforce_eager", "max_model_len", "disable_sliding_window", "disable_cascade_attn"),
    *("tensor_parallel_size", "pipeline_parallel_size", "optimization_level", "performance_mode"),
    *("attention_config", "compilation_config", "kernel_config", "additional_config"),
    *("speculative_config", "spec_method", "spec_model", "spec_tokens"),
)
_SET_BY_THE_CASES = ("kv_cache_dtype", "kv_cache_memory_bytes", "num_gpu_blocks_override", "gpu_memory_utilization")
_DRAFTER_FIELDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


def _refuse(message: str) -> NoReturn:
    raise Inconclusive(f"this build does not take the flags: {message}")


@cache
def _parser() -> ArgumentParser:
    parser: ArgumentParser = make_arg_parser(FlexibleArgumentParser())
    parser.error = _refuse  # type: ignore[method-assign]
    return parser


def engine_arguments(flags: tuple[str, ...]) -> dict[str, Any]:
    """Parse a server's flags, and return those that bear on attention, as arguments of `EngineArgs`."""
    parser = _parser()
    given, defaults = (vars(parser.parse_args(list(words))) for words in (flags, ()))
    groups = [group for group in parser._action_groups if str(group.title).startswith(_GROUPS)]
    names = {*_FLAGS, *(action.dest for group in groups for action in group._group_actions)}
    return {
        name: value
        for name, value in given.items()
        if name in names and name in EngineArgs.__dataclass_fields__ and value != defaults[name]
        if name not in _SET_BY_THE_CASES and not name.endswith("_cls") and "offload" not in name
    }


def take_drafter(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove all that asks for speculation from the arguments, and return it as one speculative config."""
    drafter = dict(arguments.pop("speculative_config", None) or {})
    return drafter | {field: arguments.pop(name) for name, field in _DRAFTER_FIELDS.items() if name in arguments}


def _kind_of(drafter: dict[str, Any]) -> str:
    """Return the kind of stand-in for a drafter. Without a method, vLLM too goes by the model's name."""
    named = str(drafter.get("method") or drafter.get("model")).lower()
    for part, kind in {"mtp": "mtp", "eagle": "eagle3", "dflash": "dflash"}.items():
        if part in named:
            return kind
    return str(drafter.get("method") or ("ngram" if named == "ngram" else "draft_model"))


def deployed_config(deployment: Deployment, preset: str | None, **overrides: Any) -> Any:
    """Build the config that `vllm serve` would, with a drafter of the same kind that needs no download."""
    arguments = engine_arguments(deployment.flags) | overrides
    model = json.loads(deployment.model)
    text = text_config(model)  # the flags that stretch a model's positions are not among those that are kept
    text["max_position_embeddings"] = max(text.get("max_position_embeddings", 0), arguments.get("max_model_len", 0))
    if arguments.get("tensor_parallel_size", 1) * arguments.get("pipeline_parallel_size", 1) > 1:
        arguments["distributed_executor_backend"] = "mp"  # so that vLLM does not ask for a GPU for each rank
    drafter = take_drafter(arguments)
    kind = _kind_of(drafter) if drafter else None
    drafts = drafter.get("num_speculative_tokens") or 1
    options = {name: value for name, value in drafter.items() if name not in ("model", "method", "revision")}
    return engine_config(model, preset, kind, drafts, drafter_options=options, as_a_server=True, **arguments)


def _scoring_options(config: Any) -> tuple[str, ...]:
    text = config.model_config.hf_text_config
    skipped = config.cache_config.kv_cache_dtype_skip_layers
    has = {
        "soft_cap": getattr(text, "attn_logit_softcapping", None),
        "alibi_slopes": config.model_config.uses_alibi,
        "window": config.model_config.get_sliding_window() and "sliding_window" not in skipped,
    }
    return tuple(option for option in has if has[option])


def settings_of(deployment: Deployment) -> EffectiveSettings:
    config = deployed_config(deployment, deployment.preset)
    model, parallel, scheduler = config.model_config, config.parallel_config, config.scheduler_config
    drafter = config.speculative_config
    return EffectiveSettings(
        query_heads=model.get_num_attention_heads(parallel),
        kv_heads=model.get_num_kv_heads(parallel),
        head_dim=model.get_head_size(),
        dtype=str(model.dtype).removeprefix("torch."),
        hybrid=model.is_hybrid,
        scoring_options=_scoring_options(config),
        gpus=parallel.world_size,
        speculation=drafter.method if drafter else None,
        drafts=drafter.num_speculative_tokens if drafter else 0,
        graph_mode=config.compilation_config.cudagraph_mode.name,
        largest_graph=config.compilation_config.max_cudagraph_capture_size or 0,
        splits=getattr(config.attention_config, "tq_max_kv_splits_for_cuda_graph", 32),
        async_scheduling=bool(scheduler.async_scheduling),
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        chunked_prefill=bool(scheduler.enable_chunked_prefill),
        max_requests=scheduler.max_num_seqs,
        max_context=model.max_model_len,
        max_chunk=scheduler.max_num_batched_tokens,
    )
