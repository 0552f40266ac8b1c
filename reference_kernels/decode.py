"""Attention straight from the packed cache. The plain version is `oracle.attention` over `oracle.decode`.

The kernels serve any number of new tokens, though `prefill` is faster for prompts. They take every length from the
device, so a captured launch stays right when lengths and block tables change.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from reference_kernels import tiles, unpack
from reference_kernels.attend import attend_kernel
from reference_kernels.constants import Constants
from reference_kernels.flash import verify_kernel
from reference_kernels.formats import SlotFormat
from reference_kernels.oracle import Scoring
from reference_kernels.paging import RUN
from reference_kernels.rotate import MIN_WIDTH, for_kernel
from reference_kernels.rows import merge_kernel, prepare_kernel
from reference_kernels.tables import level_bytes

# A warp that keeps this many outputs, and unpacks this many codes at a time, just fits its 255 registers.
WARP_OUTPUTS, WARP_CODES = 2048, 4096
RESIDENT_WARPS = 8  # of that size, in one multiprocessor of any target card
FLASH_WIDTH = 256  # the outputs of a wider head would not fit in the registers of flash attention
MAX_SPLITS = 256
SPLIT_TOKENS = 2048  # new tokens times splits. A workspace for so many lets a step or a short chunk fill any GPU.
MERGED_FLOATS = 8192  # by one program


class Tiling(NamedTuple):
    """What one program takes at a time."""

    rows: int
    keys: int
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class Requests:
    """A batch. Request i owns query tokens `query_starts[i]` up to `query_starts[i + 1]`."""

    query_starts: Tensor  # [requests + 1]
    lengths: Tensor  # [requests], new tokens included
    block_table: Tensor  # [requests, pages]
    max_query_len: int  # an upper bound; it only sizes the grid


@dataclass(frozen=True)
class Splits:
    """Room for attention over each split of the context, as `rows.merge_kernel` reads it."""

    partials: Tensor  # [splits, rows, width]
    log_sums: Tensor  # [splits, rows]


def padded_width(head_size: int) -> int:
    """Return the number of columns in which the kernels hold a head."""
    return int(max(triton.next_power_of_2(head_size), MIN_WIDTH))


def workspace_floats(tokens: int, heads: int, head_size: int, splits: int) -> int:
    return tokens * heads * splits * (padded_width(head_size) + 1)


class PagedAttention:
    """Causal attention of new tokens over a cache that already holds them."""

    def __init__(self, fmt: SlotFormat, scoring: Scoring, device: torch.device, max_splits: int = MAX_SPLITS) -> None:
        if fmt.head_size % 16 or fmt.head_size > 512:
            raise ValueError(f"head size {fmt.head_size} is not a multiple of 16 up to 512")
        self.fmt, self.scoring, self.max_splits = fmt, scoring, max_splits
        self.levels, self.width = level_bytes(fmt), padded_width(fmt.head_size)
        self.slopes, self.sinks = (
            torch.tensor(per_head, dtype=torch.float32, device=device) if per_head else None
            for per_head in (scoring.alibi_slopes, scoring.sinks)
        )
        on_gpu, interpreted = device.type == "cuda", triton.knobs.runtime.interpret
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 128
        arch = None if interpreted else triton.runtime.driver.active.get_current_target().arch
        self.overlap = arch is not None and arch >= 90
        self.on_hopper = arch in (90, None)  # the interpreter is fastest with Hopper's large tiles

    def __call__(self, queries: Tensor, cache: Tensor, requests: Requests, workspace: Tensor, out: Tensor) -> None:
        """Fill `out`, shaped like `queries`. The context is split until the card or the float32 workspace is full."""
        layer = self.constants(queries, cache)
        rows = requests.max_query_len * layer.group  # of each request and KV head
        # Only Hopper's tensor cores read shared memory. Elsewhere, flash attention would save hardly any instruction.
        if self.on_hopper and rows > 16 and self.width <= FLASH_WIDTH:
            kernel, tiling = verify_kernel, Tiling(64, 64, 4) if rows <= 64 else Tiling(128, 64, 8)
            key_order, value_order = tiles.key_order, tiles.value_order
        else:
            kernel, tiling = attend_kernel, self._decode_tiling(rows)
            key_order, value_order = unpack.key_order, unpack.value_order
        programs = triton.cdiv(rows, tiling.rows) * layer.kv_heads  # for each request and split
        wanted = self.processors * RESIDENT_WARPS // (programs * tiling.warps * len(requests.lengths))
        splits = self.splits(queries, workspace, wanted)

        kernel[(programs, len(splits.partials), len(requests.lengths))](
            *self.prepare(queries, layer, key_order),
            cache.view(torch.uint16),
            requests.block_table,
            requests.query_starts,
            requests.lengths,
            self.slopes,
            splits.partials,
            splits.log_sums,
            cache.stride(0) // 2,
            requests.block_table.stride(0),
            len(queries),
            LAYER=layer,
            ROWS=tiling.rows,
            TILE=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=layer.overlap,
        )
        self.merge(splits, requests, range(len(queries)), layer, value_order, out)

    def _decode_tiling(self, rows: int) -> Tiling:
        rows = min(max(triton.next_power_of_2(rows), 8), 32, 4 * WARP_OUTPUTS // self.width)
        warps = max(rows * self.width // WARP_OUTPUTS, 1)
        return Tiling(rows, warps * max(WARP_CODES // self.width, RUN.value), warps)

    def constants(self, queries: Tensor, cache: Tensor) -> Constants:
        fmt, (_, page_size, kv_heads, _) = self.fmt, cache.shape
        if page_size % RUN.value:
            raise ValueError(f"page size {page_size} is not a multiple of {RUN.value}")
        return Constants(
            head_size=fmt.head_size,
            width=self.width,
            kv_heads=kv_heads,
            group=queries.shape[1] // kv_heads,
            soft_cap=self.scoring.soft_cap,
            window=self.scoring.window,
            key_bits=fmt.key_bits,
            value_bits=fmt.value_bits,
            levels=self.levels,
            page_size=page_size,
            token_stride=cache.stride(1) // 2,
            head_stride=cache.stride(2) // 2,
            norm_at=fmt.norm_at // 2,
            values_at=fmt.values_at // 2,
            step_at=fmt.step_at // 2,
            minimum_at=fmt.minimum_at // 2,
            overlap=self.overlap,
        )

    def splits(self, queries: Tensor, workspace: Tensor, wanted: int) -> Splits:
        """Lay out as many of the wanted splits as the workspace has room for, and at least one."""
        tokens, heads, head_size = queries.shape
        room = len(workspace) // workspace_floats(tokens, heads, head_size, 1)
        if room == 0:
            raise ValueError(f"the workspace is too small for {tokens} query tokens")
        count = min(max(wanted, 1), self.max_splits, room)
        floats = count * tokens * heads * self.width
        return Splits(workspace[:floats].view(count, -1, self.width), workspace[floats:])

    def prepare(self, queries: Tensor, layer: Constants, key_order: triton.JITFunction) -> tuple[Tensor, Tensor]:
        """Return the queries' directions, rotated and ordered like the keys, and their sizes times the scale."""
        queries, rotate = for_kernel(queries, self.fmt)
        tokens, heads, _ = queries.shape
        directions = queries.new_empty((tokens * heads, self.width), dtype=torch.float16)
        sizes = queries.new_empty(tokens * heads, dtype=torch.float32)
        prepare_kernel[(tokens, heads)](
            queries, directions, sizes, queries.stride()[:2], self.scoring.scale, rotate, key_order, layer, num_warps=1
        )
        return directions, sizes

    def merge(
        self,
        splits: Splits,
        requests: Requests,
        tokens: range,
        layer: Constants,
        value_order: triton.JITFunction | None,
        out: Tensor,
    ) -> None:
        """Fill these tokens of `out`. They are the last of those that `splits` has room for."""
        depth = triton.next_power_of_2(len(splits.partials))
        columns = min(MERGED_FLOATS // depth, self.width)
        merge_kernel[(len(tokens), layer.kv_heads * layer.group, self.width // columns)](
            splits.partials,
            splits.log_sums,
            self.sinks,
            requests.query_starts[-1:],
            out,
            out.stride()[:2],
            tokens.start,
            tokens.stop,
            len(splits.partials),
            VALUE_ORDER=value_order,
            LAYER=layer,
            DEPTH=depth,
            COLUMNS=columns,
            num_warps=4 if depth > 8 else 1,
            launch_pdl=layer.overlap,
        )
