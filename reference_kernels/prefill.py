"""Attention for a batch that may hold prompts. The plain version is `oracle.attention` over `oracle.decode`.

A prompt has so many query rows that it pays to unpack its context once for all of them. That is done a segment at a
time, so the memory does not grow with the context.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from reference_kernels.decode import PagedAttention, Requests, padded_width, workspace_floats
from reference_kernels.flash import flash_kernel, unpack_kernel
from reference_kernels.plan import PADDING, SEGMENT, Pass, Plan

UNPACKED_CODES = 4096  # of keys, by one program


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# By the head's padded width. Hopper has 227 KB of shared memory, and the other targets have 99. The outputs of a
# wider head would not fit in the registers, so its prompts stay with the decode kernels.
HOPPER_TILINGS = {64: Tiling(128, 64, 8, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(128, 64, 8, 2)}
SMALL_TILINGS = {64: Tiling(128, 64, 8, 2), 128: Tiling(128, 64, 8, 2), 256: Tiling(64, 32, 4, 2)}


def scratch_floats(kv_heads: int, head_size: int, segment: int = SEGMENT) -> int:
    """Return what a segment adds to the float32 workspace: a float16 key and value for each token and KV head."""
    return segment * kv_heads * padded_width(head_size)


class MixedAttention:
    """Causal attention of new tokens over a cache that already holds them, with kernels of their own for prompts."""

    def __init__(self, paged: PagedAttention) -> None:
        self.paged = paged
        on_hopper = triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == 90
        self.tiling = (HOPPER_TILINGS if on_hopper else SMALL_TILINGS).get(paged.width)

    def __call__(
        self, queries: Tensor, cache: Tensor, requests: Requests, plan: Plan | None, workspace: Tensor, out: Tensor
    ) -> None:
        """Fill `out`, shaped like `queries`. With no plan, the decode kernels take the whole batch.

        A plan needs a workspace of `workspace_floats` for one split, plus `scratch_floats`.
        """
        if plan is None or self.tiling is None:
            self.paged(queries, cache, requests, workspace, out)
            return
        if plan.decode_tokens:
            count = plan.decodes
            decodes = Requests(
                requests.query_starts[: count + 1], requests.lengths[:count], requests.block_table, plan.max_decode_len
            )
            self.paged(queries[: plan.decode_tokens], cache, decodes, workspace, out)
        self._prefill(queries, cache, requests, plan, workspace, out, self.tiling)

    def _prefill(
        self,
        queries: Tensor,
        cache: Tensor,
        requests: Requests,
        plan: Plan,
        workspace: Tensor,
        out: Tensor,
        tiling: Tiling,
    ) -> None:
        tokens, heads, head_size = queries.shape
        kv_heads = cache.shape[2]
        unpacked = scratch_floats(kv_heads, head_size, plan.unpacked_tokens)
        if len(workspace) < unpacked + workspace_floats(tokens, heads, head_size, 1):
            raise ValueError(f"the workspace is too small for a prefill of {tokens} query tokens")
        scratch, partials = workspace[:unpacked].view(torch.float16), workspace[unpacked:]
        log_sums = partials[tokens * heads * head_size :]
        directions, sizes = self.paged.prepare(queries)
        group = heads // kv_heads
        for one in plan.passes:
            self._unpack(cache, requests, one, scratch)
            flash_kernel[(triton.cdiv(one.max_query_len * group, tiling.rows), kv_heads, len(one.requests))](
                directions,
                sizes,
                scratch,
                requests.query_starts,
                requests.lengths,
                self.paged.slopes,
                self.paged.sinks,
                partials,
                log_sums,
                out,
                out.stride()[:2],
                one.requests.start,
                one.start,
                one.span,
                SOFT_CAP=self.paged.scoring.soft_cap,
                WINDOW=self.paged.scoring.window,
                GROUP=group,
                D=head_size,
                ROWS=tiling.rows,
                TILE=tiling.keys,
                WIDTH=self.paged.width,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )

    def _unpack(self, cache: Tensor, requests: Requests, one: Pass, scratch: Tensor) -> None:
        halves = cache.view(torch.uint16)
        kv_heads = cache.shape[2]
        tile = UNPACKED_CODES // self.paged.width
        unpack_kernel[(one.span // tile, kv_heads, len(one.requests))](
            halves,
            requests.block_table,
            requests.lengths,
            scratch,
            halves.stride(0),
            requests.block_table.stride(0),
            one.requests.start,
            one.start,
            **self.paged.layout_arguments(halves),
            PADDING=PADDING,
            TILE=tile,
        )
