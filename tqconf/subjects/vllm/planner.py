"""Start vLLM's own engine core on a dry worker, and read back what it planned and allocated."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any

import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from tqconf.outcomes.blame import blame_by_control, subject_code
from tqconf.outcomes.errors import HarnessError, Refused, Violation
from tqconf.spec.deployment import Deployment
from tqconf.spec.models import model_config
from tqconf.spec.planning import PLANNED_CONTEXT, CachePlan, LayerPlan, PlanRequest
from tqconf.subjects.vllm import dry_worker
from tqconf.subjects.vllm.config import engine_config
from tqconf.subjects.vllm.dry_traffic import first_step_tokens, steps_of_bursts
from tqconf.subjects.vllm.planned_sizes import planned_sizes

_DRY = {"load_format": dry_worker.LOAD_FORMAT, "worker_cls": f"{dry_worker.__name__}.DryWorker"}
PLENTY_OF_BYTES = 128 * 2**30  # which cost only address space
LONGEST_BURST = 16384


def _deployed_config(request: PlanRequest, deployment: Deployment) -> Any:
    """Return a deployment's config for one stage of its pipeline."""
    from tqconf.subjects.vllm.deployment import deployed_config, weightless_config

    if request.cache_bytes:
        pinned = getattr(deployed_config(deployment, request.preset).cache_config, "kv_cache_memory_bytes", None)
        sizes = {"kv_cache_memory_bytes": pinned or request.cache_bytes}
    else:
        sizes = {
            "kv_cache_memory_bytes": max(PLENTY_OF_BYTES, 2 * deployment.gpu_bytes),
            "num_gpu_blocks_override": None,
        }
    return weightless_config(deployment, request.preset, **sizes, **_DRY)


def _config(request: PlanRequest) -> Any:
    if request.deployment:
        return _deployed_config(request, request.deployment)
    arguments: dict[str, Any] = {
        "tensor_parallel_size": request.tensor_parallel,
        "max_model_len": PLANNED_CONTEXT,
        "max_num_seqs": 8,
        "max_num_batched_tokens": request.batch_tokens,
        "enable_prefix_caching": request.prefix_caching,
        "kv_cache_dtype_skip_layers": [str(index) for index in request.unquantized_layers],
        **_DRY,
    }
    drafter = request.drafter if request.drafts else None
    arguments.update(request.settings)
    model = model_config(request.model, request.depth)
    return engine_config(model, request.preset, drafter, request.drafts, **arguments)


def _layer_plans(config: Any, cache_config: Any) -> dict[str, LayerPlan]:
    plans = {}
    for group in cache_config.kv_cache_groups:
        specs = getattr(group, "kv_cache_specs", None) or getattr(group.kv_cache_spec, "kv_cache_specs", None)
        for name in group.layer_names:
            layer = config.compilation_config.static_forward_context[name]
            spec = specs[name] if specs else group.kv_cache_spec
            if isinstance(layer.kv_cache, torch.Tensor):
                kind: Any = "turboquant" if "turboquant" in layer.kv_cache_dtype else "float"
                content = layer.kv_cache.nbytes // cache_config.num_blocks
            else:
                kind = "recurrent"
                content = sum(state.nbytes for state in layer.kv_cache) // cache_config.num_blocks
            plans[name] = LayerPlan(kind, spec.block_size, spec.page_size_bytes, content)
    return plans


def _decode_graph_tokens(runner: Any) -> list[int]:
    if hasattr(runner, "cudagraph_dispatcher"):
        graphs = dict(runner.cudagraph_dispatcher.get_capture_descs())
    else:
        graphs = runner.cudagraph_manager._capture_descs
    return sorted({graph.num_tokens for graph in graphs.get(CUDAGraphMode.FULL, [])})


@contextmanager
def started_core(request: PlanRequest) -> Iterator[Any]:
    """Yield an engine core whose cache is allocated. What is raised meanwhile is blamed on the code that raised it."""
    with subject_code(configuring=True):
        config = _config(request)
    with subject_code(), dry_worker.UntouchedMemory(), set_current_vllm_config(config):
        yield EngineCore(config, UniProcExecutor, False)


def _plan(request: PlanRequest) -> CachePlan:
    with started_core(request) as core:
        config = core.vllm_config
        runner = core.model_executor.driver_worker.model_runner
        layers = _layer_plans(config, runner.kv_cache_config)
        modules = set(runner.get_model().modules())
        own = [name for name in layers if config.compilation_config.static_forward_context[name] in modules]
        context, chunk = config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens
        is_measured = request.deployment and not request.cache_bytes
        return CachePlan(
            layers={extract_layer_index(name): layers[name] for name in sorted(own, key=extract_layer_index)},
            drafter_layers=[plan for name, plan in layers.items() if name not in own],
            tokens=PLANNED_CONTEXT * get_max_concurrency_for_kv_cache_config(config, runner.kv_cache_config),
            graph_mode=config.compilation_config.cudagraph_mode.name,
            decode_graph_tokens=_decode_graph_tokens(runner),
            steps=steps_of_bursts(core, min(chunk, LONGEST_BURST), context) if is_measured else [],
            first_step_tokens=first_step_tokens(core, min(3 * chunk, context - 1)),
            sizes=planned_sizes(config, runner, layers) if is_measured else None,
        )


@cache
def _plan_or_failure(request: PlanRequest) -> CachePlan | Exception:
    try:
        return _plan(request)
    except (Violation, Refused) as failure:
        return copy(failure)  # without its traceback, whose frames would keep the engine alive


def plan_cache(request: PlanRequest) -> CachePlan:
    """Start the engine, and return its plan. A model that does not start unquantized either is no failure."""
    plan = _plan_or_failure(request)
    if isinstance(plan, Exception) and request.cache_bytes:  # an unquantized cache would need far more
        raise plan
    if isinstance(plan, Exception):
        control_passes = isinstance(_plan_or_failure(request.control), CachePlan)
        raise blame_by_control(plan, control_passes=control_passes, if_shared=HarnessError)
    return plan
