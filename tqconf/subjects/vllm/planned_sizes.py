"""Read from a started dry worker what a deployment takes of a GPU."""

import re
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.worker.workspace import current_workspace_manager

from tqconf.spec.planning import PlannedSizes

CONTEXT_STEP = 1024
MOST_CONTEXTS = 1024
VERY_LONG = 2**26  # tokens, beside which a part of a block does not count


def _allocated_bytes(config: Any, names: Iterable[str]) -> int:
    """Return the size of these layers' caches. Layers of different groups share their memory."""
    caches = [config.compilation_config.static_forward_context[name].kv_cache for name in names]
    storages = [(cache if isinstance(cache, torch.Tensor) else cache[0]).untyped_storage() for cache in caches]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _contexts(model_config: Any) -> list[int]:
    own = model_config.max_model_len
    limit = max(own, model_config.get_and_verify_max_len(None))
    return [*range(CONTEXT_STEP, limit, CONTEXT_STEP)[:MOST_CONTEXTS], own, limit]


def _parameters(model: Any) -> tuple[int, int]:
    """Count the parameters of a model's layers, and those of its embeddings."""
    counts = {name: weight.numel() for name, weight in model.named_parameters()}
    embeddings = sum(count for name, count in counts.items() if re.search("embed|lm_head", name))
    return sum(counts.values()) - embeddings, embeddings


def planned_sizes(config: Any, runner: Any, layer_names: Iterable[str]) -> PlannedSizes:
    cache = runner.kv_cache_config
    block_bytes = _allocated_bytes(config, layer_names) // cache.num_blocks

    def request_bytes(context: int) -> int:
        with mock.patch.object(config.model_config, "max_model_len", context):
            return int(round(cache.num_blocks / get_max_concurrency_for_kv_cache_config(config, cache)) * block_bytes)

    drafter = getattr(getattr(runner, "speculator", None) or getattr(runner, "drafter", None), "model", None)
    layers, embeddings = _parameters(runner.get_model())
    return PlannedSizes(
        block_bytes=block_bytes,
        request_bytes={context: request_bytes(context) for context in _contexts(config.model_config)},
        token_bytes=round((request_bytes(2 * VERY_LONG) - request_bytes(VERY_LONG)) / VERY_LONG),
        workspace_bytes=current_workspace_manager().get_simultaneous(((1,), torch.uint8))[0].untyped_storage().nbytes(),
        layer_parameters=layers,
        embedding_parameters=embeddings,
        drafter_parameters=_parameters(drafter)[0] if drafter else 0,
    )
