"""The subject that passes everything: `reference_kernels` behind the suite's protocols."""

import torch
from torch import Tensor

from reference_kernels.decode import PagedAttention, Requests, workspace_floats
from reference_kernels.store import store
from tqconf.spec.attention import Batch, EngineConfig, GraphMode, Layer
from tqconf.spec.target import Target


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


class ReferenceBackend:
    """A backend that grants every graph mode as asked, since every batch takes the same two kernels."""

    decode_threshold = 1

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        layer = config.layer
        mode = config.graphs or "FULL_AND_PIECEWISE"
        self._kernels = ReferenceKernels(layer, device)
        self.slot_bytes = self._kernels.slot_bytes
        self.graph_mode = GraphMode(mode, decode=mode.startswith("FULL"), mixed=mode == "FULL")
        rows = max(config.step_tokens, config.max_requests * config.decode_len * layer.splits)
        self._workspace = torch.empty(workspace_floats(rows, layer.query_heads, layer.head_size, 1), device=device)

    def plan(self, batch: Batch, *, capturing: bool) -> Batch:
        return batch

    def run(self, plan: Batch, layer: int, queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor) -> Tensor:
        out = queries.new_empty(queries.shape)
        requests = Requests(plan.query_starts, plan.lengths, plan.block_table, plan.max_query_len)
        self._kernels.store(keys, values, cache, plan.slots)
        self._kernels.attention(queries, cache, requests, self._workspace, out)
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
