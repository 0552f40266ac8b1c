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


def _new_slots(cache: PagedCache, works: Sequence[Work]) -> Tensor:
    return torch.cat([cache.slots(work.blocks, work.cached, work.length) for work in works])


class BatchRunner:
    def __init__(self, backend: Backend, config: EngineConfig, caches: Sequence[PagedCache]) -> None:
        self._backend = backend
        self._config = config
        self._caches = caches
        self._cache_of_group = {config.group_of(index): cache for index, cache in enumerate(caches)}
        self._device = device = caches[0].tensor.device
        layer, requests, tokens = config.layer, config.max_requests, config.step_tokens
        self.head_counts = [layer.query_heads, layer.kv_heads, layer.kv_heads]
        shape = (config.layers, tokens, sum(self.head_counts), layer.head_size)
        self._qkv = torch.zeros(shape, dtype=layer.dtype, device=device)
        self._slots = torch.zeros(config.groups, tokens, dtype=torch.int64, device=device)
        self._starts = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self._lengths = torch.zeros(requests, dtype=torch.int32, device=device)
        blocks = caches[0].blocks_for(config.max_context)
        self._tables = torch.zeros(config.groups, requests, blocks, dtype=torch.int32, device=device)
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
        batches = self._load(works, requests, tokens, host_slack)

        with calling_subject(self._device):
            plan = self._backend.plan(batches, capturing=False)
            if captured is None:
                return self._forward(plan, tokens), False
            captured.output.fill_(torch.nan)
            captured.replay()
        return captured.output[:, : sum(counts)].clone(), True

    def seconds(self, works: Sequence[Work]) -> float:
        """Time a batch on the GPU, without a graph. Each run writes the same slots again."""
        tokens = sum(work.count for work in works)
        batches = self._load(works, len(works), tokens, host_slack=0)
        with calling_subject(self._device):
            plan = self._backend.plan(batches, capturing=False)
        return best_seconds(lambda: self._forward(plan, tokens))

    @contextmanager
    def only_writing(self, works: Sequence[Work] = ()) -> Iterator[None]:
        """Fail if the code inside changes a byte outside these new tokens' slots, in the cache of any layer."""
        with ExitStack() as watches:
            for cache in self._caches:
                watches.enter_context(cache.only_writing(_new_slots(cache, works) if works else None))
            yield

    def profile(self) -> None:
        with calling_subject(self._device), self._backend.forward_context(None, self._qkv.shape[1]):
            for layer, qkv in enumerate(self._qkv):
                self._backend.profile(layer, *qkv.split(self.head_counts, dim=1))

    def _load(self, works: Sequence[Work], requests: int, tokens: int, host_slack: int) -> list[Batch]:
        """Fill the buffers with a batch, padded to so many requests and tokens."""
        counts = [work.count for work in works]
        self._clear()
        self._qkv[:, : sum(counts)] = torch.cat([work.qkv for work in works], dim=1)
        for group, cache in self._cache_of_group.items():
            self._slots[group, : sum(counts)] = _new_slots(cache, works)
            for row, work in enumerate(works):
                self._tables[group, row, : len(work.blocks)] = cache.table_row(work.blocks)
        padding = [0] * (requests - len(works))
        lengths = [work.length for work in works] + padding
        prefilling = [work.prefilling for work in works] + [False] * len(padding)
        # Only a request that decodes can have had drafts rejected without the host knowing yet.
        bounds = [work.length + (0 if work.prefilling else host_slack) for work in works] + padding
        return self._batches(counts + padding, lengths, bounds, prefilling, tokens)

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
            batches = self._batches(counts, counts, counts, [False] * requests, tokens)
            longest = counts[-1] if uniform else tokens
            batches = [replace(batch, max_length=self._config.max_context, max_query_len=longest) for batch in batches]
            return self._backend.plan(batches, capturing=True)

        caches = [cache.tensor for cache in self._caches]
        graph = new_graph([self._qkv, self._slots, self._starts, self._lengths, self._tables, *caches])
        with self.only_writing():
            with calling_subject(self._device):
                self._forward(dummy_plan(), tokens)
                plan = dummy_plan()
            with calling_subject(self._device):
                output = graph.capture(lambda: self._forward(plan, tokens))
        self._captured.append(_Captured(requests, tokens, uniform, graph.replay, output))

    def _clear(self) -> None:
        self._slots.fill_(-1)
        self._tables.fill_(NULL_BLOCK)

    def _batches(
        self, counts: list[int], lengths: list[int], bounds: list[int], prefilling: list[bool], tokens: int
    ) -> list[Batch]:
        """Return a batch for each KV cache group. They differ only in their blocks and slots."""
        requests = len(counts)
        starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        first = Batch(
            query_starts=self._starts[: requests + 1].copy_(starts),
            lengths=self._lengths[:requests].copy_(torch.tensor(lengths)),
            block_table=self._tables[0, :requests],
            slots=self._slots[0, :tokens],
            host_query_starts=starts,
            host_lengths=torch.tensor(bounds, dtype=torch.int32),
            prefilling=torch.tensor(prefilling),
            max_query_len=max(counts),
            max_length=max(bounds),
        )
        groups = zip(self._tables[:, :requests], self._slots[:, :tokens], strict=True)
        return [replace(first, block_table=table, slots=slots) for table, slots in groups]

    def _forward(self, plan: object, tokens: int) -> Tensor:
        """Run the layers. As in a model, each one's output is used before the next runs, so they may share a buffer."""
        layer = self._config.layer
        outputs = self._qkv.new_empty(len(self._caches), tokens, layer.query_heads, layer.head_size)
        with self._backend.forward_context(plan, tokens):
            for index, cache in enumerate(self._caches):
                queries, keys, values = self._qkv[index, :tokens].split(self.head_counts, dim=1)
                outputs[index] = self._backend.run(plan, index, queries, keys, values, cache.tensor)
        return outputs
