"""The engine driver's lower half. Like a model runner, it makes scheduled tokens a batch, and runs or replays it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from tqconf.attention.cache import NULL_BLOCK, PagedCache
from tqconf.attention.device import best_seconds, calling_subject
from tqconf.attention.graphs import new_graph
from tqconf.spec.attention import Backend, Batch, EngineConfig

MIXED_GRAPH_TOKENS = 48


@dataclass(frozen=True)
class Work:
    """What one request brings to a step."""

    blocks: Sequence[int]
    cached: int
    qkv: Tensor  # [layers, new tokens, query heads + 2 * KV heads, head_size], as a fused projection leaves them
    prefilling: bool

    @property
    def count(self) -> int:
        return self.qkv.shape[1]

    @property
    def length(self) -> int:
        return self.cached + self.count


@dataclass(frozen=True)
class _Captured:
    requests: int
    tokens: int
    uniform: bool  # only for batches in which every request decodes
    replay: Callable[[], None]
    output: Tensor


class BatchRunner:
    def __init__(self, backend: Backend, config: EngineConfig, caches: Sequence[PagedCache]) -> None:
        self._backend = backend
        self._config = config
        self._caches = caches
        cache = caches[0]  # a request has the same blocks in each
        self._device = device = cache.tensor.device
        layer, requests, tokens = config.layer, config.max_requests, config.step_tokens
        self.head_counts = [layer.query_heads, layer.kv_heads, layer.kv_heads]
        shape = (config.layers, tokens, sum(self.head_counts), layer.head_size)
        self._qkv = torch.zeros(shape, dtype=layer.dtype, device=device)
        self._slots = torch.zeros(tokens, dtype=torch.int64, device=device)
        self._starts = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self._lengths = torch.zeros(requests, dtype=torch.int32, device=device)
        self._table = torch.zeros(requests, cache.blocks_for(config.max_context), dtype=torch.int32, device=device)
        self._captured: list[_Captured] = []

    def capture(self, request_counts: Sequence[int]) -> None:
        """Capture what the build's graph mode calls for, largest first."""
        mode = self._backend.graph_mode
        if mode.mixed:
            self._capture(self._config.max_requests, MIXED_GRAPH_TOKENS, uniform=False)
        elif mode.decode:
            for requests in sorted(request_counts, reverse=True):
                self._capture(requests, requests * self._config.decode_len, uniform=True)

    def run(self, works: Sequence[Work], host_slack: int, *, eager: bool) -> tuple[Tensor, bool]:
        """Run a batch. Return each layer's output for all new tokens, and whether it came from a graph."""
        counts = [work.count for work in works]
        captured = None if eager else self._smallest_graph(works)
        requests, tokens = (captured.requests, captured.tokens) if captured else (len(works), sum(counts))
        batch = self._load(works, requests, tokens, host_slack)

        with calling_subject(self._device):
            plan = self._backend.plan(batch, capturing=False)
            if captured is None:
                return self._forward(plan, tokens), False
            captured.output.fill_(torch.nan)
            captured.replay()
        return captured.output[:, : sum(counts)].clone(), True

    def seconds(self, works: Sequence[Work]) -> float:
        """Time a batch on the GPU, without a graph. Each run writes the same slots again."""
        tokens = sum(work.count for work in works)
        batch = self._load(works, len(works), tokens, host_slack=0)
        with calling_subject(self._device):
            plan = self._backend.plan(batch, capturing=False)
        return best_seconds(lambda: self._forward(plan, tokens))

    def new_slots(self, works: Sequence[Work]) -> Tensor:
        return torch.cat([self._caches[0].slots(work.blocks, work.cached, work.length) for work in works])

    @contextmanager
    def only_writing(self, slots: Tensor | None = None) -> Iterator[None]:
        """Fail if the code inside changes a byte outside these slots, in the cache of any layer."""
        with ExitStack() as watches:
            for cache in self._caches:
                watches.enter_context(cache.only_writing(slots))
            yield

    def profile(self) -> None:
        with calling_subject(self._device):
            for layer, qkv in enumerate(self._qkv):
                self._backend.profile(layer, *qkv.split(self.head_counts, dim=1))

    def _load(self, works: Sequence[Work], requests: int, tokens: int, host_slack: int) -> Batch:
        """Fill the buffers with a batch, padded to so many requests and tokens."""
        counts = [work.count for work in works]
        self._clear()
        self._qkv[:, : sum(counts)] = torch.cat([work.qkv for work in works], dim=1)
        self._slots[: sum(counts)] = self.new_slots(works)
        for row, work in enumerate(works):
            self._table[row, : len(work.blocks)] = torch.tensor(work.blocks)
        padding = [0] * (requests - len(works))
        lengths = [work.length for work in works] + padding
        prefilling = [work.prefilling for work in works] + [False] * len(padding)
        # Only a request that decodes can have had drafts rejected without the host knowing yet.
        bounds = [work.length + (0 if work.prefilling else host_slack) for work in works] + padding
        return self._batch(counts + padding, lengths, bounds, prefilling, tokens)

    def _smallest_graph(self, works: Sequence[Work]) -> _Captured | None:
        uniform = all(not work.prefilling and work.count == self._config.decode_len for work in works)
        tokens = sum(work.count for work in works)
        usable = [graph for graph in self._captured if uniform or not graph.uniform]
        fitting = [graph for graph in usable if graph.requests >= len(works) and graph.tokens >= tokens]
        return min(fitting, key=lambda graph: graph.tokens, default=None)

    def _capture(self, requests: int, tokens: int, *, uniform: bool) -> None:
        """Warm up and capture on a dummy batch, as vLLM's runners do: no context, and every slot is padding."""
        counts = [(tokens + i) // requests for i in range(requests)]

        def dummy_plan() -> object:
            self._clear()
            batch = self._batch(counts, counts, counts, [False] * requests, tokens)
            longest = counts[-1] if uniform else tokens
            batch = replace(batch, max_length=self._config.max_context, max_query_len=longest)
            return self._backend.plan(batch, capturing=True)

        caches = [cache.tensor for cache in self._caches]
        graph = new_graph([self._qkv, self._slots, self._starts, self._lengths, self._table, *caches])
        with self.only_writing():
            with calling_subject(self._device):
                self._forward(dummy_plan(), tokens)
                plan = dummy_plan()
            with calling_subject(self._device):
                output = graph.capture(lambda: self._forward(plan, tokens))
        self._captured.append(_Captured(requests, tokens, uniform, graph.replay, output))

    def _clear(self) -> None:
        self._slots.fill_(-1)
        self._table.fill_(NULL_BLOCK)

    def _batch(
        self, counts: list[int], lengths: list[int], bounds: list[int], prefilling: list[bool], tokens: int
    ) -> Batch:
        requests = len(counts)
        starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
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
        """Run the layers. As in a model, each one's output is used before the next runs, so they may share a buffer."""
        layer = self._config.layer
        outputs = self._qkv.new_empty(len(self._caches), tokens, layer.query_heads, layer.head_size)
        for index, cache in enumerate(self._caches):
            queries, keys, values = self._qkv[index, :tokens].split(self.head_counts, dim=1)
            outputs[index] = self._backend.run(plan, index, queries, keys, values, cache.tensor)
        return outputs
