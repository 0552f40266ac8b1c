"""What the build's own configuration makes of a deployment's flags and model."""

import json
import os
import re
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

from pydantic import ValidationError
from vllm.platforms import current_platform

from tqconf.canaries import dflash2
from tqconf.machine.gpus import GIB
from tqconf.outcomes.errors import Inconclusive, UnknownModel
from tqconf.spec.deployment import Deployment, DoesNotStart, EffectiveSettings, MemorySettings
from tqconf.subjects.vllm.absent_flashinfer import offer_flashinfer
from tqconf.subjects.vllm.config import engine_config, takes_model
from tqconf.subjects.vllm.server_flags import engine_arguments

_DRAFTER_FIELDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_OF_THE_DRAFT_CHECKPOINT = ("model", "method", "revision", "code_revision", "quantization")
# A worker with no GPU is one rank of one stage, and moves nothing to the host.
_BEYOND_A_DRY_WORKER = re.compile(
    r"(pipeline|data|decode_context|prefill_context)_parallel.*|.*offload.*|enable_extensible_kv_cache|.*lora.*"
    r"|enable_(sleep_mode|cumem_allocator|dbo|eplb|elastic_ep)|ubatch_size"
)
_MAKES_ROOM = re.compile(r"(pipeline|data|decode_context|prefill_context)_parallel_size|offload_group_size")
_OF_THE_EMULATION = re.compile(r"flashinfer|not installed|cumem|sleep mode|\bray\b|available GPUs", re.IGNORECASE)
_LIFTS_THE_LIMIT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_EXTENSIBLE_CACHE = "vllm.v1.worker.extensible_kv_cache"


def take_drafter(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove all that asks for speculation from the arguments, and return it as one speculative config."""
    drafter = dict(arguments.pop("speculative_config", None) or {})
    return drafter | {field: arguments.pop(name) for name, field in _DRAFTER_FIELDS.items() if name in arguments}


def _kind_of(drafter: dict[str, Any]) -> str:
    """Return the kind of stand-in for a drafter. Without a method, vLLM too goes by the model's name."""
    named = str(drafter.get("method") or drafter.get("model")).lower()
    if "dflash" in named and dflash2.is_named_in(str(drafter.get("model"))):
        return "dflash2"
    for part, kind in {"mtp": "mtp", "eagle": "eagle3", "dflash": "dflash"}.items():
        if part in named:
            return kind
    return str(drafter.get("method") or ("ngram" if named == "ngram" else "draft_model"))


def _config(model: dict[str, Any], preset: str | None, arguments: dict[str, Any]) -> Any:
    """Build the config that `vllm serve` would, with a drafter of the same kind that needs no download."""
    arguments = dict(arguments)
    if any(name.endswith("parallel_size") for name in arguments):
        arguments["distributed_executor_backend"] = "mp"  # so that vLLM does not ask for a GPU for each rank
    drafter = take_drafter(arguments)
    kind = _kind_of(drafter) if drafter else None
    drafts = drafter.get("num_speculative_tokens") or 1
    options = {name: value for name, value in drafter.items() if name not in _OF_THE_DRAFT_CHECKPOINT}
    return engine_config(model, preset, kind, drafts, drafter_options=options, as_a_server=True, **arguments)


def _check_quantization_name(model: dict[str, Any], name: str) -> None:
    """Check that the flag names a method of the build, or a checkpoint's format for which the build has one."""
    as_a_format = model | {"quantization_config": {"quant_method": name.replace("_", "-")}}
    if not any(takes_model(one, quantization=name) for one in (model, as_a_format)):
        raise Inconclusive(
            f"the build has no --quantization {name}, unless the checkpoint chooses one: give --tq-model-config"
        )


def _in_words(refusal: BaseException | None) -> str:
    if isinstance(refusal, ValidationError):  # whose own text has the whole input, and a link to pydantic's manual
        return "; ".join(": ".join([*map(str, error["loc"]), error["msg"]]) for error in refusal.errors())
    return " ".join(str(refusal).split())


def _has_stand_in_drafter(arguments: dict[str, Any]) -> bool:
    drafter = take_drafter(dict(arguments))
    return bool(drafter) and _kind_of(drafter) != "ngram" and (_kind_of(drafter) != "mtp" or "model" in drafter)


def deployed_config(deployment: Deployment, preset: str | None) -> Any:
    """Return the config for all of a deployment's flags. Raise DoesNotStart if the build refuses them."""
    if current_platform.device_type == "cpu" and not deployment.is_turboquant:
        offer_flashinfer()
    model = json.loads(deployment.model)
    arguments = engine_arguments(deployment.flags)
    if "quantization" in arguments and not deployment.model_is_own:
        _check_quantization_name(model, arguments.pop("quantization"))
    try:
        return _config(model, preset, {"language_model_only": False} | arguments)
    except UnknownModel as shared_with_the_control:
        refusal = shared_with_the_control.__cause__
    _config(model, None, {})  # raises if the model alone is what the build does not take
    said = _in_words(refusal)
    is_deliberate = isinstance(refusal, (ValueError, NotImplementedError, AssertionError))
    if not is_deliberate or _has_stand_in_drafter(arguments) or _OF_THE_EMULATION.search(said):
        raise Inconclusive(f"the flags cannot be set up without the real model and its GPUs: {said}")
    raise DoesNotStart(f"the build refuses the flags: {said}")


def weightless_config(deployment: Deployment, preset: str | None, **overrides: Any) -> Any:
    """Return the config in which a dry worker can build the deployment's model."""
    model = json.loads(deployment.model)
    arguments = engine_arguments(deployment.flags)
    arguments = {name: value for name, value in arguments.items() if not _BEYOND_A_DRY_WORKER.fullmatch(name)}
    if not deployment.model_is_own:
        arguments.pop("quantization", None)
    return _config(model, preset, arguments | overrides | {"language_model_only": True})


def _memory_settings(deployment: Deployment, config: Any) -> MemorySettings:
    cache, model = config.cache_config, config.model_config
    text = model.hf_text_config
    is_extensible = bool(getattr(cache, "enable_extensible_kv_cache", False) and find_spec(_EXTENSIBLE_CACHE))
    sizing = vars(import_module(_EXTENSIBLE_CACHE)) if is_extensible else {}
    media = model.multimodal_config if model.is_multimodal_model else None
    layer_types = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    expert_width = (getattr(text, "moe_intermediate_size", 0) or 0) * (getattr(text, "num_experts_per_tok", 0) or 0)
    width = expert_width or getattr(text, "intermediate_size", 0)
    width = min(width) if isinstance(width, list) else width
    scheduler = config.scheduler_config
    tokens = min(scheduler.max_num_batched_tokens, model.max_model_len * scheduler.max_num_seqs)
    offloading = getattr(getattr(config, "offload_config", None), "uva", cache)
    return MemorySettings(
        share=getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization),
        pinned_bytes=getattr(cache, "kv_cache_memory_bytes", None) or 0,
        pinned_blocks=cache.num_gpu_blocks_override or 0,
        is_extensible=is_extensible,
        margin_bytes=sizing.get("KV_CACHE_MARGIN_FLOOR_BYTES", 0),
        reserved_bytes=sizing.get("KV_CACHE_NON_TORCH_RESERVE_BYTES", 0),
        has_encoders=bool(media and any(map(media.get_limit_per_prompt, ("image", "video")))),
        not_modelled=tuple(
            f"--{name.replace('_', '-')}" for name in engine_arguments(deployment.flags) if _MAKES_ROOM.fullmatch(name)
        ),
        offloaded_weight_bytes=getattr(offloading, "cpu_offload_gb", 0) * GIB,
        attention_layers=sum(kind != "linear_attention" for kind in layer_types),
        mlp_bytes=3 * 2 * width * tokens // config.parallel_config.tensor_parallel_size,  # gate, up and their product
    )


def _scoring_options(config: Any) -> tuple[str, ...]:
    text = config.model_config.hf_text_config
    skipped = config.cache_config.kv_cache_dtype_skip_layers
    has = {
        "soft_cap": getattr(text, "attn_logit_softcapping", None),
        "alibi_slopes": config.model_config.uses_alibi,
        "window": config.model_config.get_sliding_window() and "sliding_window" not in skipped,
    }
    return tuple(option for option in has if has[option])


def _not_judged(deployment: Deployment, config: Any) -> Iterator[str]:
    if getattr(config.model_config, "is_mm_prefix_lm", False):
        yield "the model's image tokens attend both ways, and no case has those: add --language-model-only"
    if os.environ.get(_LIFTS_THE_LIMIT):
        arguments = engine_arguments(deployment.flags)
        positions = {name: arguments[name] for name in ("max_model_len", "hf_overrides") if name in arguments}
        with mock.patch.dict(os.environ, {_LIFTS_THE_LIMIT: "0"}):
            if not takes_model(json.loads(deployment.model), **positions):
                yield "the context is longer than the model's positions, which can give NaN: lower --max-model-len"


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
        not_judged=tuple(_not_judged(deployment, config)),
        memory=_memory_settings(deployment, config),
    )
