"""The engine driver's lower half. Like a model runner, it makes scheduled tokens a batch, and runs or replays it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from tqconf.drivers.cache import NULL_PAGE, PagedCache
from tqconf.drivers.calls import call_subject
from tqconf.drivers.graphs import Graph, new_graph
from tqconf.outcomes import subject_code
from tqconf.subjects.api import Backend, Batch, Deployment

MIXED_GRAPH_TOKENS = 48


@dataclass(frozen=True)
class Work:
    """What one request brings to a step."""

    pages: Sequence[int]
    cached: int
    qkv: Tensor  # [new tokens, query heads + 2 * KV heads, head_size], as a fused projection leaves them
    prefilling: bool

    @property
    def length(self) -> int:
        return self.cached + len(self.qkv)


@dataclass(frozen=True)
class _Captured:
    requests: int
    tokens: int
    uniform: bool  # only for batches in which every request decodes
    graph: Graph
    output: Tensor


class Runner:
    def __init__(self, backend: Backend, deployment: Deployment, cache: PagedCache) -> None:
        self._backend, self._deployment, self._cache = backend, deployment, cache
        self._device = device = cache.tensor.device
        layer, requests, tokens = deployment.layer, deployment.max_requests, deployment.max_context
        self.head_counts = [layer.query_heads, layer.kv_heads, layer.kv_heads]
        self._qkv = torch.zeros(tokens, sum(self.head_counts), layer.head_size, dtype=layer.dtype, device=device)
        self._slots = torch.zeros(tokens, dtype=torch.int64, device=device)
        self._starts = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self._lengths = torch.zeros(requests, dtype=torch.int32, device=device)
        self._table = torch.zeros(requests, cache.pages_for(tokens), dtype=torch.int32, device=device)
        self._captured: list[_Captured] = []

    def capture(self, request_counts: Sequence[int]) -> None:
        """Capture what the build's graph mode calls for, largest first."""
        mode, deployment = self._backend.graph_mode, self._deployment
        if mode.mixed:
            self._capture(deployment.max_requests, MIXED_GRAPH_TOKENS, uniform=False)
        elif mode.decode:
            for requests in sorted(request_counts, reverse=True):
                self._capture(requests, requests * deployment.decode_len, uniform=True)

    def run(self, works: Sequence[Work], host_slack: int, *, eager: bool) -> tuple[Tensor, bool]:
        """The output for all new tokens, and whether it came from a graph."""
        counts = [len(work.qkv) for work in works]
        captured = None if eager else self._smallest_graph(works)
        requests, tokens = (captured.requests, captured.tokens) if captured else (len(works), sum(counts))
        self._clear()
        self._qkv[: sum(counts)] = torch.cat([work.qkv for work in works])
        self._slots[: sum(counts)] = torch.cat([self._cache.slots(w.pages, w.cached, w.length) for w in works])
        for row, work in enumerate(works):
            self._table[row, : len(work.pages)] = torch.tensor(work.pages)
        padding = [0] * (requests - len(works))
        lengths = [work.length for work in works] + padding
        prefilling = [work.prefilling for work in works] + [False] * len(padding)
        # Only a request that decodes can have had drafts rejected without the host knowing yet.
        bounds = [work.length + (0 if work.prefilling else host_slack) for work in works] + padding
        batch = self._batch(counts + padding, lengths, bounds, prefilling, tokens)

        with subject_code():
            plan = self._backend.plan(batch, capturing=False)
        if captured:
            captured.output.fill_(torch.nan)
            call_subject(self._device, captured.graph.replay)
            return captured.output[: sum(counts)].clone(), True
        return call_subject(self._device, lambda: self._forward(plan, tokens)), False

    def _smallest_graph(self, works: Sequence[Work]) -> _Captured | None:
        uniform = all(not work.prefilling and len(work.qkv) == self._deployment.decode_len for work in works)
        tokens = sum(len(work.qkv) for work in works)
        fitting = [
            c for c in self._captured if c.requests >= len(works) and c.tokens >= tokens and (uniform or not c.uniform)
        ]
        return min(fitting, key=lambda c: c.tokens, default=None)

    def _capture(self, requests: int, tokens: int, *, uniform: bool) -> None:
        """A warm-up and a capture on the dummy batch of vLLM's runners: no context, and every slot is padding."""
        counts = [(tokens + i) // requests for i in range(requests)]

        def dummy_plan() -> object:
            self._clear()
            batch = self._batch(counts, counts, counts, [False] * requests, tokens)
            longest = counts[-1] if uniform else tokens
            batch = replace(batch, max_length=self._deployment.max_context, max_query_len=longest)
            return self._backend.plan(batch, capturing=True)

        graph = new_graph([self._qkv, self._slots, self._starts, self._lengths, self._table, self._cache.tensor])
        with self._cache.only_writing():
            call_subject(self._device, lambda: self._forward(dummy_plan(), tokens))
            plan = call_subject(self._device, dummy_plan)
            output = call_subject(self._device, lambda: graph.capture(lambda: self._forward(plan, tokens)))
        self._captured.append(_Captured(requests, tokens, uniform, graph, output))

    def _clear(self) -> None:
        self._slots.fill_(-1)
        self._table.fill_(NULL_PAGE)

    def _batch(
        self, counts: list[int], lengths: list[int], bounds: list[int], prefilling: list[bool], tokens: int
    ) -> Batch:
        requests, starts = len(counts), torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        return Batch(
            query_starts=self._starts[: requests + 1].copy_(starts),
            lengths=self._lengths[:requests].copy_(torch.tensor(lengths)),
            block_table=self._table[:requests],
            slots=self._slots[:tokens],
            host_query_starts=starts,
            host_lengths=torch.tensor(bounds, dtype=torch.int32),
            prefilling=torch.tensor(prefilling),
            max_query_len=max(counts),
            max_length=max(bounds),
        )

    def _forward(self, plan: object, tokens: int) -> Tensor:
        queries, keys, values = self._qkv[:tokens].split(self.head_counts, dim=1)
        return self._backend.run(plan, queries, keys, values, self._cache.tensor)
