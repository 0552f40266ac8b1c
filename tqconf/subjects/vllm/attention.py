"""Real `Attention` layers, with whichever backend vLLM selects for them, its metadata builder and the workspace."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import AttentionConfig, CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker import workspace

from tqconf.outcomes.errors import Refused
from tqconf.spec.attention import Batch, EngineConfig, GraphMode, Layer
from tqconf.spec.models import small_model
from tqconf.subjects.vllm.config import engine_config, runner_module
from tqconf.subjects.vllm.locking import lock_as_the_runner_does


def _names(settings: EngineConfig, config: Any) -> list[str]:
    """Name layers that have full attention in a hybrid, are no boundary layers in a dense model, and are quantized."""
    indices = count(3, 4 if settings.model == "hybrid" else 1)
    skipped = config.cache_config.kv_cache_dtype_skip_layers if settings.flags else ()
    quantized = (index for index in indices if str(index) not in skipped)
    return [f"model.layers.{index}.self_attn.attn" for index in islice(quantized, settings.layers)]


def _other_arguments(flags: tuple[str, ...]) -> dict[str, Any]:
    """Return a deployment's arguments, but for those that are about the sizes and the drafter of its own model."""
    if not flags:
        return {}
    from tqconf.subjects.vllm.deployment import take_drafter
    from tqconf.subjects.vllm.server_flags import engine_arguments, layer_arguments

    arguments = layer_arguments(flags)
    take_drafter(arguments)
    kept = {name: value for name, value in arguments.items() if not re.search("parallel|mamba|capture|long_", name)}
    return kept | {"tensor_parallel_size": engine_arguments(flags).get("tensor_parallel_size", 1)}


def _config(settings: EngineConfig) -> Any:
    layer = settings.layer
    splits = {"tq_max_kv_splits_for_cuda_graph": layer.splits}
    arguments = _other_arguments(settings.flags)
    ranks = arguments.get("tensor_parallel_size", settings.tensor_parallel)
    kv_heads = min(settings.model_kv_heads or ranks, ranks) * layer.kv_heads
    # With the executor named, vLLM does not ask for a GPU for each rank.
    parallel = {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp"} if ranks > 1 else {}
    attention = arguments.get("attention_config") or AttentionConfig()
    arguments |= parallel | {
        "dtype": str(layer.dtype).removeprefix("torch."),
        "block_size": layer.page_size,
        "max_model_len": settings.max_context,
        "max_num_batched_tokens": settings.step_tokens,
        "max_num_seqs": settings.max_requests,
        "enable_chunked_prefill": settings.chunked_prefill,
        "attention_config": dataclasses.replace(attention, **_known_fields(AttentionConfig, splits)),
        "compilation_config": {"cudagraph_mode": settings.graphs} if settings.graphs else {},
    }
    model = small_model(settings.model, ranks * layer.query_heads, kv_heads, layer.head_size, settings.max_context)
    return engine_config(model, layer.preset, settings.speculation, settings.drafts, **arguments)


def _known_fields(dataclass: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in dataclasses.fields(dataclass) if field.name in values}


def _attention(layer: Layer, config: Any, name: str) -> Any:
    sinks = {"sinks": torch.tensor(layer.sinks)} if layer.sinks else {}
    return Attention(
        layer.query_heads,
        layer.head_size,
        layer.scoring.scale,
        layer.kv_heads,
        alibi_slopes=list(layer.alibi_slopes) if layer.alibi_slopes else None,
        logits_soft_cap=layer.soft_cap,
        per_layer_sliding_window=layer.window,
        cache_config=config.cache_config,
        prefix=name,
        **sinks,
    )


def _common_metadata(batch: Batch) -> Any:
    fields = {
        "query_start_loc": batch.query_starts,
        "query_start_loc_cpu": batch.host_query_starts,
        "seq_lens": batch.lengths,
        "seq_lens_cpu_upper_bound": batch.host_lengths,
        "num_reqs": len(batch.lengths),
        "num_actual_tokens": len(batch.slots),
        "max_query_len": batch.max_query_len,
        "max_seq_len": batch.max_length,
        "block_table_tensor": batch.block_table,
        "slot_mapping": batch.slots,
        "is_prefilling": batch.prefilling,
    }
    return CommonAttentionMetadata(**_known_fields(CommonAttentionMetadata, fields))


class StepPlan(NamedTuple):
    """What the runner puts into a step's forward context, by layer name. The layers of a group share both."""

    metadata: dict[str, Any]
    slots: dict[str, Tensor]


class VllmBackend:
    def __init__(self, settings: EngineConfig, device: torch.device) -> None:
        self.config = config = _config(settings)
        layer = settings.layer
        names = _names(settings, config)
        self._groups = [
            [name for index, name in enumerate(names) if settings.group_of(index) == group]
            for group in range(settings.groups)
        ]
        workspace.reset_workspace_manager()
        workspace.init_workspace_manager(device)
        with set_current_vllm_config(config):
            with set_default_torch_dtype(layer.dtype), device:
                self._layers = [_attention(layer, config, name) for name in names]
            self.attention = self._layers[0]
            backend = self.attention.get_attn_backend()
            spec = self._cache_spec(backend)
            self._builders = [backend.get_builder_cls()(spec, group, config, device) for group in self._groups]
            support = type(self._builders[0]).get_cudagraph_support(config, spec)
            self._mode = config.compilation_config.resolve_cudagraph_mode_and_sizes(
                support, backend.__name__, settings.decode_len
            )
        full = CUDAGraphMode.FULL
        self.graph_mode = GraphMode(self._mode.name, self._mode.decode_mode() == full, self._mode.mixed_mode() == full)
        self.decode_threshold = self._builders[0].reorder_batch_threshold or 0

        if hasattr(backend, "get_kv_cache_shape"):
            cache_dtype = config.cache_config.cache_dtype
            shape = backend.get_kv_cache_shape(1, 16, 1, layer.head_size, cache_dtype_str=cache_dtype)
            self.heads_first = shape[1] == 1
            self.slot_bytes = shape[-1]
        else:
            self.heads_first = True
            self.slot_bytes = spec.page_size_bytes // (spec.block_size * layer.kv_heads)

    def _cache_spec(self, backend: Any) -> Any:
        if hasattr(self.attention, "get_kv_cache_config"):
            spec = self.attention.get_kv_cache_config(self.config).spec
        else:
            spec = self.attention.get_kv_cache_spec(self.config)
        return backend.customize_spec(spec) if hasattr(backend, "customize_spec") else spec

    def view(self, cache: Tensor) -> Tensor:
        """Return the cache in the layout in which this build's runner hands it over."""
        if self.heads_first:
            return cache.transpose(1, 2)
        if not cache.is_contiguous():
            raise Refused("this build's TurboQuant backend takes only a cache without gaps between its pages")
        return cache

    def plan(self, batches: Sequence[Batch], *, capturing: bool) -> StepPlan:
        plan = StepPlan({}, {})
        for names, builder, batch in zip(self._groups, self._builders, batches, strict=True):
            common = _common_metadata(batch)
            metadata = builder.build_for_cudagraph_capture(common) if capturing else builder.build(0, common)
            plan.metadata.update(dict.fromkeys(names, metadata))
            plan.slots.update(dict.fromkeys(names, batch.slots))
        return plan

    def forward_context(self, plan: StepPlan | None, tokens: int) -> AbstractContextManager[object]:
        metadata, slots = plan or (None, None)
        context: AbstractContextManager[object] = set_forward_context(
            metadata, self.config, num_tokens=tokens, slot_mapping=slots
        )
        return context

    def run(self, plan: StepPlan, layer: int, queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor) -> Tensor:
        attention = self._layers[layer]
        attention.kv_cache = self.view(cache)
        output: Tensor = attention(queries.flatten(1), keys.flatten(1), values.flatten(1))
        return output.view(queries.shape)

    def profile(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        self._layers[layer](queries.flatten(1), keys.flatten(1), values.flatten(1))

    def lock_workspace(self) -> bool:
        """Lock as the build's runner would: after capturing, so not without graphs. Some runners never lock."""
        return self._mode != CUDAGraphMode.NONE and lock_as_the_runner_does(runner_module(self.config))

    def workspace(self) -> Tensor:
        first_byte: Tensor = workspace.current_workspace_manager().get_simultaneous(((1,), torch.uint8))[0]
        return first_byte


class VllmKernels:
    """Store and decode through the backend's two public methods, so with the arguments that serving gives them."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        settings = EngineConfig(layer, max_requests=64, max_context=32768, chunked_prefill=False)
        self._backend = VllmBackend(settings, device)
        self.slot_bytes = self._backend.slot_bytes

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        attention = self._backend.attention
        attention.impl.do_kv_cache_update(attention, keys, values, self._backend.view(cache), slots)

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        self.planned_decode(queries, cache, block_table, lengths, out)()

    def planned_decode(
        self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
    ) -> Callable[[], object]:
        """Do the host's share of a decode, and return the rest, which a graph can capture."""
        attention = self._backend.attention
        unused = queries.new_zeros(len(queries), attention.num_kv_heads, attention.head_size)
        return self.planned_step((queries, unused, unused), cache, block_table, lengths, out)

    def planned_step(
        self, new: tuple[Tensor, Tensor, Tensor], cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
    ) -> Callable[[], object]:
        """Plan a step of queries, keys and values, equally many for each request. Return what each layer then runs."""
        requests, tokens = len(lengths), len(new[0])
        query_len = tokens // requests
        attention = self._backend.attention
        starts = torch.arange(0, tokens + 1, query_len, dtype=torch.int32)
        host_lengths = lengths.cpu()
        batch = Batch(
            query_starts=starts.to(cache.device),
            lengths=lengths,
            block_table=block_table,
            slots=torch.full((tokens,), -1, device=cache.device),
            host_query_starts=starts,
            host_lengths=host_lengths,
            prefilling=torch.full((requests,), query_len > 1),
            max_query_len=query_len,
            max_length=int(host_lengths.max()),
        )
        (metadata,) = self._backend.plan([batch], capturing=False).metadata.values()
        pages = self._backend.view(cache)
        return lambda: attention.impl.forward(attention, *new, pages, metadata, output=out)
