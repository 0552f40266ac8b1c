"""Attention straight from the packed cache. The plain version is `oracle.attention` over `oracle.decode`.

The kernels serve any number of new tokens, though `prefill` is faster for prompts. They take every length from the
device, so a captured launch stays right when lengths and block tables change.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from reference_kernels.attend import RUN, attend_kernel, merge_kernel, prepare_kernel
from reference_kernels.formats import SlotFormat
from reference_kernels.oracle import Scoring
from reference_kernels.rotate import MIN_WIDTH, for_kernel
from reference_kernels.tables import level_bytes

# A warp that keeps this many outputs, and unpacks this many codes at a time, just fits its 255 registers.
WARP_OUTPUTS, WARP_CODES = 2048, 4096
RESIDENT_WARPS = 8  # of that size, in one multiprocessor of any target card
MAX_SPLITS = 256
MERGED_FLOATS = 8192  # by one program


@dataclass(frozen=True)
class Requests:
    """A batch. Request i owns query tokens `query_starts[i]` up to `query_starts[i + 1]`."""

    query_starts: Tensor  # [requests + 1]
    lengths: Tensor  # [requests], new tokens included
    block_table: Tensor  # [requests, pages]
    max_query_len: int  # an upper bound; it only sizes the grid


def padded_width(head_size: int) -> int:
    """Return the number of columns in which the kernels hold a head."""
    return int(max(triton.next_power_of_2(head_size), MIN_WIDTH))


def workspace_floats(tokens: int, heads: int, head_size: int, splits: int) -> int:
    return tokens * heads * splits * (head_size + 1)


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
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 128
        self.card_warps = processors * RESIDENT_WARPS

    def __call__(self, queries: Tensor, cache: Tensor, requests: Requests, workspace: Tensor, out: Tensor) -> None:
        """Fill `out`, shaped like `queries`. The context is split until the card or the float32 workspace is full."""
        fmt, width, halves = self.fmt, self.width, cache.view(torch.uint16)
        tokens, heads, _ = queries.shape
        _, page_size, kv_heads, _ = cache.shape
        if page_size % RUN.value:
            raise ValueError(f"page size {page_size} is not a multiple of {RUN.value}")
        room = len(workspace) // workspace_floats(tokens, heads, fmt.head_size, 1)
        if room == 0:
            raise ValueError(f"the workspace is too small for {tokens} query tokens")

        group = heads // kv_heads
        pairs = requests.max_query_len * group
        rows = min(max(triton.next_power_of_2(pairs), 8), 32, 4 * WARP_OUTPUTS // width)
        warps = max(rows * width // WARP_OUTPUTS, 1)
        programs = triton.cdiv(pairs, rows) * kv_heads  # for each request and split
        wanted = self.card_warps // (programs * warps * len(requests.lengths))
        splits = min(max(wanted, 1), self.max_splits, room)
        log_sums = workspace[tokens * heads * splits * fmt.head_size :]

        attend_kernel[(programs, splits, len(requests.lengths))](
            *self.prepare(queries),
            halves,
            requests.block_table,
            requests.query_starts,
            requests.lengths,
            self.slopes,
            workspace,
            log_sums,
            halves.stride(0),
            requests.block_table.stride(0),
            **self.layout_arguments(halves),
            SOFT_CAP=self.scoring.soft_cap,
            WINDOW=self.scoring.window,
            KV_HEADS=kv_heads,
            GROUP=group,
            ROWS=rows,
            TILE=warps * max(WARP_CODES // width, RUN.value),
            num_warps=warps,
            num_stages=1,
        )
        depth = triton.next_power_of_2(splits)
        columns = min(MERGED_FLOATS // depth, width)
        merge_kernel[(tokens, heads, triton.cdiv(fmt.head_size, columns))](
            workspace,
            log_sums,
            self.sinks,
            requests.query_starts[-1:],
            out,
            out.stride()[:2],
            splits,
            D=fmt.head_size,
            DEPTH=depth,
            COLUMNS=columns,
        )

    def layout_arguments(self, halves: Tensor) -> dict[str, object]:
        """Return what a kernel needs in order to unpack this cache, which it reads in 16-bit halves."""
        return {
            "TOKEN_STRIDE": halves.stride(1),
            "HEAD_STRIDE": halves.stride(2),
            "PAGE": halves.shape[1],
            "D": self.fmt.head_size,
            "WIDTH": self.width,
            "LEVELS": self.levels,
            "KEY_BITS": self.fmt.key_bits,
            "VALUE_BITS": self.fmt.value_bits,
            "NORM_AT": self.fmt.norm_at // 2,
            "VALUES_AT": self.fmt.values_at // 2,
            "STEP_AT": self.fmt.step_at // 2,
        }

    def prepare(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries' directions, rotated like the keys, and their sizes, which include the scale."""
        queries, rotate = for_kernel(queries, self.fmt)
        directions = queries.new_empty((*queries.shape[:2], self.width), dtype=torch.float16)
        sizes = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        prepare_kernel[tuple(sizes.shape)](
            queries,
            directions,
            sizes,
            queries.stride()[:2],
            self.scoring.scale,
            D=self.fmt.head_size,
            ROTATE=rotate,
            KEY_BITS=self.fmt.key_bits,
            WIDTH=self.width,
            num_warps=1,
        )
        return directions, sizes
