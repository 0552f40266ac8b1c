"""The subject that passes everything: `reference_kernels` behind the suite's protocols."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from reference_kernels.decode import PagedAttention, Requests, workspace_floats
from reference_kernels.plan import SEGMENT, Plan, plan_prefill
from reference_kernels.prefill import MixedAttention, Step, scratch_floats
from reference_kernels.store import store
from tqconf.spec.attention import Batch, EngineConfig, GraphMode, Layer
from tqconf.spec.target import Target

CPU_SEGMENT = 384  # so short that the cases without a GPU cross segments too, and long enough for short chunks to share


class ReferenceKernels:
    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer = layer
        self.slot_bytes = layer.format.size
        self.attention = PagedAttention(layer.format, layer.scoring, device, layer.splits)

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        store(keys, values, cache, slots, self.layer.format)

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        starts = torch.arange(len(queries) + 1, device=queries.device)
        floats = workspace_floats(len(queries), self.layer.query_heads, self.layer.head_size, self.layer.splits)
        workspace = torch.empty(floats, device=queries.device)
        self.attention(queries, cache, Requests(starts, lengths, block_table, max_query_len=1), workspace, out)


@dataclass(frozen=True)
class PlannedBatch:
    batches: Sequence[Batch]  # by KV cache group
    prefill: Plan | None


class ReferenceBackend:
    """A backend that grants every graph mode as asked, since the decode kernels can take any batch."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        layer = config.layer
        mode = config.graphs or "FULL_AND_PIECEWISE"
        self._config = config
        self._kernels = ReferenceKernels(layer, device)
        self._attention = MixedAttention(self._kernels.attention)
        self._segment = SEGMENT if device.type == "cuda" else CPU_SEGMENT
        self.slot_bytes = self._kernels.slot_bytes
        self.decode_threshold = config.decode_len
        self.graph_mode = GraphMode(mode, decode=mode.startswith("FULL"), mixed=mode == "FULL")
        rows = max(config.step_tokens, config.max_requests * config.decode_len * layer.splits)
        floats = workspace_floats(rows, layer.query_heads, layer.head_size, 1)
        floats += scratch_floats(layer.kv_heads, layer.head_size, self._segment)
        self._workspace = torch.empty(floats, device=device)

    def plan(self, batches: Sequence[Batch], *, capturing: bool) -> PlannedBatch:
        if capturing:
            return PlannedBatch(batches, None)
        starts, bounds = batches[0].host_query_starts.tolist(), batches[0].host_lengths.tolist()
        return PlannedBatch(batches, plan_prefill(starts, bounds, self._segment))

    def forward_context(self, plan: PlannedBatch | None, tokens: int) -> AbstractContextManager[object]:
        return nullcontext()

    def run(
        self, plan: PlannedBatch, layer: int, queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        batch = plan.batches[self._config.group_of(layer)]
        requests = Requests(batch.query_starts, batch.lengths, batch.block_table, batch.max_query_len)
        self._kernels.store(keys, values, cache, batch.slots)
        self._attention(Step(queries, keys, values), cache, requests, plan.prefill, self._workspace, out)
        return out

    def profile(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        """Do nothing, since a step takes no memory but its output."""

    def lock_workspace(self) -> bool:
        return True  # it has its final size from the start

    def workspace(self) -> Tensor:
        return self._workspace


class ReferenceSubject:
    presets = ()

    def __init__(self, target: Target) -> None:
        self._device = torch.device(target.device)

    def describe(self) -> dict[str, str]:
        return {}

    def kernels(self, layer: Layer) -> ReferenceKernels:
        return ReferenceKernels(layer, self._device)

    def backend(self, config: EngineConfig) -> ReferenceBackend:
        return ReferenceBackend(config, self._device)
