"""The subject that passes everything: `reference_kernels` behind the suite's protocols."""

import torch
from torch import Tensor

from reference_kernels.decode import PagedAttention, Requests, workspace_floats
from reference_kernels.store import store
from tqconf.subjects.api import Batch, Deployment, GraphMode, Layer
from tqconf.target import Target


class ReferenceKernels:
    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self.slot_bytes = layer, layer.format.size
        self.attention = PagedAttention(layer.format, layer.scoring, device, layer.splits)

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        store(keys, values, cache, slots, self.layer.format)

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        starts = torch.arange(len(queries) + 1, device=queries.device)
        floats = workspace_floats(len(queries), self.layer.query_heads, self.layer.head_size, self.layer.splits)
        workspace = torch.empty(floats, device=queries.device)
        self.attention(queries, cache, Requests(starts, lengths, block_table, max_query_len=1), workspace, out)


class ReferenceBackend:
    """Every batch takes the same two kernels, so every graph mode is granted as asked."""

    decode_threshold = 1

    def __init__(self, deployment: Deployment, device: torch.device) -> None:
        layer, mode = deployment.layer, deployment.graphs or "FULL_AND_PIECEWISE"
        self._kernels = ReferenceKernels(layer, device)
        self.slot_bytes = self._kernels.slot_bytes
        self.graph_mode = GraphMode(mode, decode=mode.startswith("FULL"), mixed=mode == "FULL")
        rows = max(deployment.max_context, deployment.max_requests * deployment.decode_len * layer.splits)
        self._workspace = torch.empty(workspace_floats(rows, layer.query_heads, layer.head_size, 1), device=device)

    def plan(self, batch: Batch, *, capturing: bool) -> Batch:
        return batch

    def run(self, plan: Batch, queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor) -> Tensor:
        out = queries.new_empty(queries.shape)
        requests = Requests(plan.query_starts, plan.lengths, plan.block_table, plan.max_query_len)
        self._kernels.store(keys, values, cache, plan.slots)
        self._kernels.attention(queries, cache, requests, self._workspace, out)
        return out

    def lock_workspace(self) -> None:
        """It has its final size from the start."""

    def workspace(self) -> Tensor:
        return self._workspace


class Reference:
    def __init__(self, target: Target) -> None:
        self._device = torch.device(target.device)

    def describe(self) -> dict[str, str]:
        return {}

    def kernels(self, layer: Layer) -> ReferenceKernels:
        return ReferenceKernels(layer, self._device)

    def backend(self, deployment: Deployment) -> ReferenceBackend:
        return ReferenceBackend(deployment, self._device)
