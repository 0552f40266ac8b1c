"""Attention for a batch that may hold prompts. The plain version is `oracle.attention` over `oracle.decode`.

A prompt has so many query rows that it pays to unpack its context once for all of them. That is done a segment at a
time, so the memory does not grow with the context.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from reference_kernels import tiles
from reference_kernels.constants import Constants
from reference_kernels.decode import PagedAttention, Requests, Tiling, padded_width
from reference_kernels.flash import prompt_kernel, unpack_kernel
from reference_kernels.plan import PADDING, SEGMENT, Pass, Plan
from reference_kernels.rotate import for_kernel

UNPACKED_CODES = 4096  # of keys, by one program
WAVES = 3  # a short chunk's context is split until each multiprocessor has this many programs, so that few stand idle
SHORTEST_SPLIT = 1024  # tokens

# By the head's padded width. Hopper has 227 KB of shared memory, and the other targets have 99. The prompts of a wider
# head stay with the decode kernels.
HOPPER_TILINGS = {64: Tiling(128, 64, 8, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(128, 64, 8, 2)}
SMALL_TILINGS = {64: Tiling(128, 64, 8, 2), 128: Tiling(128, 64, 8, 2), 256: Tiling(64, 32, 4, 2)}


@dataclass(frozen=True)
class Step:
    """The new tokens of a batch, each [tokens, heads, head_size].

    Prompts attend to these keys and values, which have lost nothing yet. Without them, they read the cache alone.
    """

    queries: Tensor
    keys: Tensor | None = None
    values: Tensor | None = None


def scratch_floats(kv_heads: int, head_size: int, segment: int = SEGMENT) -> int:
    """Return what a segment adds to the float32 workspace: a float16 key and value for each token and KV head."""
    return segment * kv_heads * padded_width(head_size)


class MixedAttention:
    """Causal attention of new tokens over a cache that already holds them, with kernels of their own for prompts."""

    def __init__(self, paged: PagedAttention) -> None:
        self.paged = paged
        self.tiling = (HOPPER_TILINGS if paged.on_hopper else SMALL_TILINGS).get(paged.width)

    def __call__(
        self, step: Step, cache: Tensor, requests: Requests, plan: Plan | None, workspace: Tensor, out: Tensor
    ) -> None:
        """Fill `out`, shaped like the queries. With no plan, the decode kernels take the whole batch.

        A plan needs a workspace of `scratch_floats`, plus `workspace_floats` for at least one split.
        """
        if plan is None or self.tiling is None:
            self.paged(step.queries, cache, requests, workspace, out)
            return
        if plan.decode_tokens:
            count = plan.decodes
            decodes = Requests(
                requests.query_starts[: count + 1], requests.lengths[:count], requests.block_table, plan.max_decode_len
            )
            self.paged(step.queries[: plan.decode_tokens], cache, decodes, workspace, out)
        self._prefill(step, cache, requests, plan, workspace, out, self.tiling)

    def _prefill(
        self, step: Step, cache: Tensor, requests: Requests, plan: Plan, workspace: Tensor, out: Tensor, tiling: Tiling
    ) -> None:
        paged, queries = self.paged, step.queries
        layer = paged.constants(queries, cache)

        def programs(one: Pass) -> int:
            return int(triton.cdiv(one.max_query_len * layer.group, tiling.rows) * layer.kv_heads)

        longest = max(plan.passes, key=lambda one: one.span)
        wanted = WAVES * paged.processors // (programs(longest) * len(longest.requests))
        unpacked = scratch_floats(layer.kv_heads, layer.head_size, plan.unpacked_tokens)
        splits = paged.splits(queries, workspace[unpacked:], min(wanted, longest.span // SHORTEST_SPLIT))
        needs_merge = len(splits.partials) > 1 or paged.sinks is not None
        scratch = workspace[:unpacked].view(torch.float16)
        directions, sizes = paged.prepare(queries, layer, tiles.key_order)
        keys, rotate = (None, False) if step.keys is None else for_kernel(step.keys, paged.fmt)

        for one in plan.passes:
            _unpack(cache, requests, one, keys, step.values, scratch, layer, rotate=rotate)
            prompt_kernel[(programs(one), len(splits.partials), len(one.requests))](
                directions,
                sizes,
                scratch,
                requests.query_starts,
                requests.lengths,
                paged.slopes,
                splits.partials,
                splits.log_sums,
                None if needs_merge else out,
                out.stride()[:2],
                len(queries),
                one.requests.start,
                one.start,
                one.span,
                LAYER=layer,
                ROWS=tiling.rows,
                TILE=tiling.keys,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        if needs_merge:
            paged.merge(splits, requests, range(plan.decode_tokens, len(queries)), layer, None, out)


def _unpack(
    cache: Tensor,
    requests: Requests,
    one: Pass,
    keys: Tensor | None,
    values: Tensor | None,
    scratch: Tensor,
    layer: Constants,
    *,
    rotate: bool,
) -> None:
    tile = UNPACKED_CODES // layer.width
    unpack_kernel[(one.span // tile, layer.kv_heads, len(one.requests))](
        cache.view(torch.uint16),
        requests.block_table,
        requests.query_starts,
        requests.lengths,
        keys,
        values,
        scratch,
        *(None if new is None else new.stride()[:2] for new in (keys, values)),
        cache.stride(0) // 2,
        requests.block_table.stride(0),
        one.requests.start,
        one.start,
        ROTATE=rotate,
        LAYER=layer,
        PADDING=PADDING,
        TILE=tile,
    )
