"""The kernel layer's driver: one store or decode call at a time, on memory that is laid out to expose it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from reference_kernels.codecs import RowFormat
from reference_kernels.formats import SlotFormat
from tqconf.attention.cache import NULL_BLOCK, PagedCache, Placement
from tqconf.attention.checks.output import Expectation, deviation
from tqconf.attention.checks.rows import OwnRows
from tqconf.attention.checks.slots import VllmSlots
from tqconf.attention.device import calling_subject
from tqconf.attention.inputs import Inputs
from tqconf.outcomes.blame import subject_code
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.outcomes.measurements import assert_at_most
from tqconf.spec.attention import Layer, PlannedKernels, Subject

E4B15_ONE = 15 << 3  # the byte for 1.0 when the exponent bias is 15


class CacheFormat(Protocol):
    """What a kernel case needs to know of a layout: vLLM's, or a subject's own."""

    def encode(self, keys: Tensor, values: Tensor) -> Tensor:
        """Return the oracle's slots for these keys and values."""

    def expect(self, queries: Tensor, slots: Tensor, layer: Layer) -> Expectation:
        """Return the oracle's attention over what the slots stand for."""

    def storable(self, x: Tensor) -> Tensor:
        """Return these keys or values, scaled down if the format defines nothing for their size."""

    def assert_stored(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Check that the slots hold the keys and values as well as the oracle's would."""

    def assert_distortion(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Check that the slots lose as much of these Gaussian vectors as theory says."""


class KernelDriver:
    def __init__(self, subject: Subject, layer: Layer, device: torch.device, seed: int, placement: Placement) -> None:
        self.layer = layer
        self.device = device
        self.inputs = Inputs(layer, device, seed)
        self._placement = placement
        self._has_own_layout = bool(subject.presets)
        with subject_code(configuring=True):
            self.kernels = subject.kernels(layer)

    @cached_property
    def format(self) -> CacheFormat:
        if not self._has_own_layout:
            return VllmSlots(self.observe_slot_format())
        rows = getattr(self.kernels, "format", None)
        if not isinstance(rows, RowFormat) or rows.size != self.kernels.slot_bytes:
            raise HarnessError("kernels that have `presets` need a `format`: a RowFormat whose size is `slot_bytes`")
        return OwnRows(rows)

    def observe_slot_format(self) -> SlotFormat:
        """Return vLLM's slot format, with the 8-bit float that this build writes on this architecture."""
        slot = self.layer.format
        if self.kernels.slot_bytes != slot.size:
            raise Violation("slot-size", f"a slot has {self.kernels.slot_bytes} bytes, not {slot.size}")
        if slot.fp8_keys:
            ones = torch.ones(1, self.layer.kv_heads, slot.head_size, dtype=self.layer.dtype, device=self.device)
            if self.store(ones, ones)[0, 0, 0] == E4B15_ONE:
                return replace(slot, fp8_bias=15)
        return slot

    def contexts(self, lengths: Sequence[int]) -> list[Tensor]:
        """Return slots of Gaussian tokens. The oracle encodes them, so that decode is judged apart from store."""
        contexts = []
        for length in lengths:
            keys, values = self.inputs.vectors(length), self.inputs.vectors(length)
            contexts.append(self.format.encode(keys, values))
        return contexts

    def store(self, keys: Tensor, values: Tensor, *, padding: int = 0) -> Tensor:
        """Return the slots [tokens, heads, bytes] that the subject writes, with padding tokens mixed in."""
        cache = self._new_cache(2 * math.ceil(len(keys) / self.layer.page_size) + 1)
        slots = self._scattered_slots(cache, len(keys))
        order = torch.tensor(self.inputs.shuffled(range(len(keys) + padding)), device=self.device)
        mapping = torch.cat([slots, slots.new_full((padding,), -1)])[order].to(self._placement.slots_dtype)
        sent = [torch.cat([x, self.inputs.vectors(padding)])[order] for x in (keys, values)]
        given = [self._placed(x) for x in sent]
        with cache.only_writing(slots), calling_subject(self.device):
            self.kernels.store(given[0], given[1], cache.tensor, mapping)
        _assert_unchanged(given, sent)
        return cache.read(slots)

    def decode(self, queries: Tensor, contexts: Sequence[Tensor]) -> Tensor:
        """Return the subject's attention of each query over its context, which is laid out in shuffled blocks."""
        counts = [math.ceil(len(context) / self.layer.page_size) for context in contexts]
        cache = self._new_cache(sum(counts) + 1)
        free = self.inputs.shuffled(cache.blocks)
        table = torch.full((len(contexts), max(counts)), NULL_BLOCK, dtype=self._placement.table_dtype)
        for i, (context, count) in enumerate(zip(contexts, counts, strict=True)):
            blocks = [free.pop() for _ in range(count)]
            table[i, :count] = torch.tensor(blocks)
            cache.write(cache.slots(blocks, 0, len(context)), context)
        lengths = torch.tensor([len(context) for context in contexts], dtype=torch.int32, device=self.device)

        sent = [queries, table.to(self.device), lengths]
        given = [self._placed(sent[0]), self._placed(sent[1]), lengths.clone()]
        guarded = queries.new_full((len(queries) + 2, *queries.shape[1:]), torch.nan)
        with cache.only_writing(), calling_subject(self.device):
            self.kernels.decode(given[0], cache.tensor, given[1], given[2], guarded[1:-1])
        _assert_unchanged(given, sent)
        assert_at_most("elements written around the output", int((~guarded[[0, -1]].isnan()).sum()), 0, "stray-write")
        return guarded[1:-1]

    def planned_decode(
        self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
    ) -> Callable[[], object]:
        """Return what each layer of a server runs for this decode. That leaves out any planning on the host."""
        if not isinstance(self.kernels, PlannedKernels):
            return partial(self.kernels.decode, queries, cache, block_table, lengths, out)
        with calling_subject(self.device):
            return self.kernels.planned_decode(queries, cache, block_table, lengths, out)

    def assert_stores(self, keys: Tensor, values: Tensor, *, padding: int = 0) -> Tensor:
        """Store the keys and values, check their slots, and return those."""
        slots = self.store(keys, values, padding=padding)
        self.format.assert_stored(slots, keys, values)
        return slots

    def assert_decodes(self, contexts: Sequence[Tensor], queries: Tensor | None = None) -> None:
        """Check that each request's output equals attention over what its slots stand for."""
        queries = self.inputs.queries(len(contexts)) if queries is None else queries
        output = self.decode(queries, contexts)
        for i, context in enumerate(contexts):
            expected = self.format.expect(queries[i : i + 1], context, self.layer)
            deviation(output[i : i + 1], expected).check(hint=f"request {i}, of length {len(context)}")

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the scores [queries, heads, keys] that the subject gives to keys which it stored itself.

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

    def _new_cache(self, blocks: int) -> PagedCache:
        return PagedCache(self.layer, self.kernels.slot_bytes, blocks, self.device, self._placement)

    def _scattered_slots(self, cache: PagedCache, count: int) -> Tensor:
        """Pick the cache's very last and first slot, then others at random."""
        *others, last = range(cache.blocks.start * cache.block_size, cache.blocks.stop * cache.block_size)
        return torch.tensor([last, 0, *self.inputs.shuffled(others)][:count], device=self.device)

    def _placed(self, x: Tensor) -> Tensor:
        if not self._placement.strided:
            return x.clone()
        wide = torch.cat([x.flip(0), x, x.flip(0)], dim=1)
        return wide[:, x.shape[1] : 2 * x.shape[1]]


def _assert_unchanged(given: Sequence[Tensor], sent: Sequence[Tensor]) -> None:
    changed = sum(int((a != b).sum()) for a, b in zip(given, sent, strict=True))
    assert_at_most("input elements changed", changed, 0, "stray-write")
