"""vLLM's TurboQuant backend with other kernels. The cache's size, layout and planning stay vLLM's own."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.turboquant_attn import TurboQuantAttentionBackend
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.worker.workspace import current_workspace_manager, is_workspace_manager_initialized

from reference_kernels.decode import SPLIT_TOKENS, PagedAttention, Requests, workspace_floats
from reference_kernels.formats import SlotFormat
from reference_kernels.oracle import Scoring
from reference_kernels.plan import Plan, plan_prefill
from reference_kernels.prefill import MixedAttention, Step, scratch_floats
from reference_kernels.store import store

logger = init_logger("vllm.tqconf")


@dataclass
class Metadata:
    """Views of the runner's buffers on the device. The host's lengths may be too long, and only size the `prefill`."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    max_query_len: int
    prefill: Plan | None


def _plan(common: CommonAttentionMetadata) -> Plan | None:
    if common.max_query_len == 1:
        return None
    bounds = common.seq_lens_cpu_upper_bound
    max_lengths = [common.max_seq_len] * common.num_reqs if bounds is None else bounds.tolist()
    return plan_prefill(common.query_start_loc_cpu.tolist(), max_lengths)


def _keeps_blocks_elsewhere(transfer: Any) -> bool:
    """Return whether a KV connector can bring in blocks that another server wrote. Offloading to RAM cannot."""
    if transfer is None or transfer.kv_connector is None:
        return False
    options = transfer.kv_connector_extra_config
    if transfer.kv_connector == "OffloadingConnector":
        return bool(options.get("spec_name", "CPUOffloadingSpec") != "CPUOffloadingSpec")
    return bool(transfer.kv_connector != "SimpleCPUOffloadConnector" or options.get("disk_path"))


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        logger.info_once("TurboQuant is served by turboquant-conformance's reference kernels", scope="process")
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)  # decodes are fastest before the prompts
        if is_workspace_manager_initialized():  # at its full size before any graph can capture its address
            for name in layer_names:
                vllm_config.compilation_config.static_forward_context[name].impl.workspace()

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        common = common_attn_metadata
        return Metadata(
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.num_actual_tokens,
            common.max_query_len,
            _plan(common),
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Metadata:
        """Leave the whole batch to the decode kernels, since a plan would not hold for a replayed batch."""
        return replace(self.build(0, common_attn_metadata), prefill=None)


class Impl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **features: Any,
    ) -> None:
        if asked := [
            name for name, value in {"sliding_window": sliding_window, **features}.items() if value is not None
        ]:
            raise NotImplementedError(f"the reference backend does not support {', '.join(asked)}")
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self._format = SlotFormat.of(kv_cache_dtype.removeprefix("turboquant_"), head_size)
        config = get_current_vllm_config()
        stock_keys_differ = self._format.fp8_keys and not current_platform.has_device_capability(89)
        if stock_keys_differ and _keeps_blocks_elsewhere(config.kv_transfer_config):
            raise NotImplementedError(
                "below sm_89, vLLM stores the keys of k8v4 in another format than the reference backend, which would "
                "misread such blocks from this KV connector: choose another preset, or offload only to RAM"
            )
        scoring = Scoring(scale, logits_soft_cap or None, tuple(alibi_slopes) if alibi_slopes else None)
        self._attention = MixedAttention(PagedAttention(self._format, scoring, torch.empty(0).device))
        self._reads_another_layer = kv_sharing_target_layer_name is not None
        tokens = max(config.scheduler_config.max_num_batched_tokens, SPLIT_TOKENS)
        self._workspace_floats = workspace_floats(tokens, num_heads, head_size, 1)
        self._workspace_floats += scratch_floats(num_kv_heads, head_size)

    def workspace(self) -> Tensor:
        floats: Tensor = current_workspace_manager().get_simultaneous(((self._workspace_floats,), torch.float32))[0]
        return floats

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        store(key, value, self._pages(kv_cache), slot_mapping, self._format)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        workspace, batch = self.workspace(), attn_metadata  # also in the run that measures memory, which has no batch
        if batch is None or batch.num_actual_tokens == 0:
            return output.zero_()
        requests = Requests(batch.query_start_loc, batch.seq_lens, batch.block_table, batch.max_query_len)
        count = batch.num_actual_tokens
        step = Step(query[:count]) if self._reads_another_layer else Step(query[:count], key[:count], value[:count])
        self._attention(step, self._pages(kv_cache), requests, batch.prefill, workspace, output)
        return output

    def _pages(self, kv_cache: Tensor) -> Tensor:
        """vLLM hands the cache over with heads before tokens."""
        if kv_cache.shape[1::2] != (self.num_kv_heads, self._format.size):
            raise RuntimeError(f"the reference backend does not fit this vLLM: its cache has shape {kv_cache.shape}")
        return kv_cache.transpose(1, 2)


class ReferenceBackend(TurboQuantAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)


def take_over() -> None:
    register_backend(AttentionBackendEnum.TURBOQUANT)(ReferenceBackend)
