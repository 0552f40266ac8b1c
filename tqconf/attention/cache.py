"""A paged cache in which every byte that a subject has no business with is poisoned and watched."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tqconf.outcomes.measurements import assert_at_most
from tqconf.spec.attention import Layer

POISON = 0xFF  # NaN in every float field, so reading an unused slot spoils the output
GUARD_BYTES = 4096
NULL_BLOCK = 0  # where the unused entries of a block table point, as in vLLM


@dataclass(frozen=True)
class Placement:
    """How the arguments lie in memory."""

    table_dtype: torch.dtype = torch.int32
    slots_dtype: torch.dtype = torch.int64
    strided: bool = False  # inputs are slices of wider tensors, as after a fused QKV projection
    offset_bytes: int = 0  # before the first block in use
    gap_bytes: int = 0  # after each block


class PagedCache:
    def __init__(
        self, layer: Layer, slot_bytes: int, blocks: int, device: torch.device, placement: Placement, group: int = 0
    ) -> None:
        """Allocate this many blocks, and the null block before them, for a layer of this KV cache group."""
        self._group = group
        self.block_size = layer.page_size
        token_bytes = layer.kv_heads * slot_bytes
        stride = layer.page_size * token_bytes + placement.gap_bytes
        skipped = math.ceil(placement.offset_bytes / stride)
        self.blocks = range(skipped + 1, skipped + 1 + blocks)
        memory = torch.empty(2 * GUARD_BYTES + self.blocks.stop * stride, dtype=torch.uint8, device=device)
        shape = (self.blocks.stop, layer.page_size, layer.kv_heads, slot_bytes)
        self.tensor = memory.as_strided(shape, (stride, token_bytes, slot_bytes, 1), GUARD_BYTES)
        # Skipped blocks are never touched, so on a CPU they cost no memory.
        self._watched = [memory[: GUARD_BYTES + stride], memory[GUARD_BYTES + max(skipped, 1) * stride :]]
        for region in self._watched:
            region.fill_(POISON)

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def table_row(self, blocks: Sequence[int]) -> Tensor:
        """Return the blocks that a request has in this cache's group, given those that it has in the first group."""
        first = self.blocks.start
        return first + (torch.tensor(blocks, dtype=torch.int64) - first + self._group) % len(self.blocks)

    def slots(self, blocks: Sequence[int], start: int, stop: int) -> Tensor:
        """Return the slots in which a request with these blocks keeps its tokens from `start` up to `stop`."""
        position = torch.arange(start, stop)
        block = self.table_row(blocks)[position // self.block_size]
        return (block * self.block_size + position % self.block_size).to(self.tensor.device)

    def read(self, slots: Tensor) -> Tensor:
        return self.tensor[slots // self.block_size, slots % self.block_size]

    def write(self, slots: Tensor, data: Tensor) -> None:
        self.tensor[slots // self.block_size, slots % self.block_size] = data

    @contextmanager
    def only_writing(self, slots: Tensor | None = None) -> Iterator[None]:
        """Fail if the code inside changes any byte outside these slots."""
        slots = self.slots([], 0, 0) if slots is None else slots
        before = [region.clone() for region in self._watched]
        old = self.read(slots)
        yield
        new = self.read(slots)
        self.write(slots, old)
        strays = sum(int((now != then).count_nonzero()) for now, then in zip(self._watched, before, strict=True))
        self.write(slots, new)
        assert_at_most("bytes changed outside the new tokens' slots", strays, 0, "stray-write")
