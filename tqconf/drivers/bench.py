"""The kernel layer's driver: one store or decode call at a time, on memory that is laid out to expose it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.formats import SlotFormat
from tqconf.checks.attention import Expectation, deviation, expect
from tqconf.checks.distortion import assert_key_distortion, assert_value_distortion
from tqconf.checks.limits import assert_at_most
from tqconf.checks.stored import assert_stored
from tqconf.drivers.cache import NULL_PAGE, PagedCache, Placement
from tqconf.drivers.calls import call_subject
from tqconf.drivers.inputs import Inputs
from tqconf.outcomes import Violation, subject_code
from tqconf.subjects.api import Layer, Subject

E4B15_ONE = 15 << 3  # the byte for 1.0 when the exponent bias is 15


class Bench:
    def __init__(self, subject: Subject, layer: Layer, device: torch.device, seed: int, placement: Placement) -> None:
        self.layer, self.device, self.inputs = layer, device, Inputs(layer, device, seed)
        self._placement = placement
        with subject_code(configuring=True):
            self.kernels = subject.kernels(layer)

    @cached_property
    def format(self) -> SlotFormat:
        """The slot format. Which 8-bit float it has depends on build and architecture, so that is observed."""
        fmt = self.layer.format
        if self.kernels.slot_bytes != fmt.size:
            raise Violation("slot-size", f"a slot has {self.kernels.slot_bytes} bytes, not {fmt.size}")
        if fmt.fp8_keys:
            ones = torch.ones(1, self.layer.kv_heads, fmt.head_size, dtype=self.layer.dtype, device=self.device)
            if self.store(ones, ones)[0, 0, 0] == E4B15_ONE:
                return replace(fmt, fp8_bias=15)
        return fmt

    def encode(self, keys: Tensor, values: Tensor) -> Tensor:
        return oracle.encode(keys, values, self.format)

    def expect(self, queries: Tensor, context: Tensor, layer: Layer | None = None) -> Expectation:
        """Attention over what the cache bytes stand for, by this layer's scoring or another's."""
        return expect(queries, *oracle.decode(context, self.format), layer or self.layer)

    def storable(self, x: Tensor) -> Tensor:
        """These keys or values, scaled down if the format cannot hold them. This one saturates."""
        return x

    def assert_stored(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        assert_stored(slots, keys, values, self.format)

    def assert_distortion(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        stored_keys, stored_values = oracle.decode(slots, self.format)
        assert_value_distortion(stored_values, values, self.format)
        assert_key_distortion(stored_keys, keys, self.format)

    def contexts(self, lengths: Sequence[int]) -> list[Tensor]:
        """Gaussian tokens, encoded by the oracle: decode is judged apart from store, and in far less time."""
        return [self.encode(self.inputs.vectors(n), self.inputs.vectors(n)) for n in lengths]

    def store(self, keys: Tensor, values: Tensor, *, padding: int = 0) -> Tensor:
        """The slots [tokens, heads, bytes] that the subject writes. Padding tokens are mixed in, to go nowhere."""
        cache = self._new_cache(2 * -(-len(keys) // self.layer.page_size) + 1)
        slots = self._scattered_slots(cache, len(keys))
        order = torch.tensor(self.inputs.shuffled(range(len(keys) + padding)), device=self.device)
        mapping = torch.cat([slots, slots.new_full((padding,), -1)])[order].to(self._placement.slots_dtype)
        sent = [torch.cat([x, self.inputs.vectors(padding)])[order] for x in (keys, values)]
        given = [self._placed(x) for x in sent]
        with cache.only_writing(slots):
            call_subject(self.device, lambda: self.kernels.store(given[0], given[1], cache.tensor, mapping))
        self._assert_unchanged(given, sent)
        return cache.read(slots)

    def decode(self, queries: Tensor, contexts: Sequence[Tensor]) -> Tensor:
        """The subject's attention of each query over its context, which is laid out in shuffled pages."""
        counts = [-(-len(context) // self.layer.page_size) for context in contexts]
        cache = self._new_cache(sum(counts) + 1)
        free = self.inputs.shuffled(cache.pages)
        table = torch.full((len(contexts), max(counts)), NULL_PAGE, dtype=self._placement.table_dtype)
        for i, (context, count) in enumerate(zip(contexts, counts, strict=True)):
            pages = [free.pop() for _ in range(count)]
            table[i, :count] = torch.tensor(pages)
            cache.write(cache.slots(pages, 0, len(context)), context)
        lengths = torch.tensor([len(context) for context in contexts], dtype=torch.int32, device=self.device)

        sent = [queries, table.to(self.device), lengths]
        given = [self._placed(sent[0]), self._placed(sent[1]), lengths.clone()]
        guarded = queries.new_full((len(queries) + 2, *queries.shape[1:]), torch.nan)
        with cache.only_writing():
            call_subject(
                self.device, lambda: self.kernels.decode(given[0], cache.tensor, given[1], given[2], guarded[1:-1])
            )
        self._assert_unchanged(given, sent)
        assert_at_most("elements written around the output", int((~guarded[[0, -1]].isnan()).sum()), 0, "stray-write")
        return guarded[1:-1]

    def assert_decodes(self, contexts: Sequence[Tensor], queries: Tensor | None = None) -> None:
        """Each request's output equals attention over what its cache bytes stand for."""
        queries = self.inputs.queries(len(contexts)) if queries is None else queries
        output = self.decode(queries, contexts)
        for i, context in enumerate(contexts):
            expected = self.expect(queries[i : i + 1], context)
            deviation(output[i : i + 1], expected).check(hint=f"request {i}, of length {len(context)}")

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The scores [queries, heads, keys] that the subject gives to keys which it stored itself.

        This needs no knowledge of the slot layout. Token i gets the one-hot value i, so the output is the softmax;
        one more token has a zero key, whose score of zero sets the origin.
        """
        keys = torch.cat([keys, torch.zeros_like(keys[:1])])
        return self.read_scores(queries, self.store(keys, self.one_hot_values(len(keys))))

    def one_hot_values(self, count: int) -> Tensor:
        eye = torch.eye(count, self.layer.head_size, dtype=self.layer.dtype, device=self.device)
        return eye[:, None].repeat(1, self.layer.kv_heads, 1)

    def read_scores(self, queries: Tensor, context: Tensor) -> Tensor:
        logs = self.decode(queries, [context] * len(queries))[..., : len(context)].double().log()
        return logs[..., :-1] - logs[..., -1:]

    def _new_cache(self, pages: int) -> PagedCache:
        return PagedCache(self.layer, self.kernels.slot_bytes, pages, self.device, self._placement)

    def _scattered_slots(self, cache: PagedCache, count: int) -> Tensor:
        """The cache's very last and first slot, then others at random."""
        *others, last = range(cache.pages.start * cache.page_size, cache.pages.stop * cache.page_size)
        return torch.tensor([last, 0, *self.inputs.shuffled(others)][:count], device=self.device)

    def _placed(self, x: Tensor) -> Tensor:
        if not self._placement.strided:
            return x.clone()
        wide = torch.cat([x.flip(0), x, x.flip(0)], dim=1)
        return wide[:, x.shape[1] : 2 * x.shape[1]]

    @staticmethod
    def _assert_unchanged(given: Sequence[Tensor], sent: Sequence[Tensor]) -> None:
        changed = sum(int((a != b).sum()) for a, b in zip(given, sent, strict=True))
        assert_at_most("input elements changed", changed, 0, "stray-write")
