"""What all attention kernels do with their query rows: prepare them, find them, score them and merge their splits.

A row is one query head of one token. Between the kernels, rows lie in the order [KV head, token, head of the group], so
that those which read the same keys follow each other.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from reference_kernels.rotate import hadamard

NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two of them is not NaN
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2


class Block(NamedTuple):
    """The rows of one program. They share a request and a KV head."""

    kv_head: tl.tensor
    first_row: tl.tensor
    first_result: tl.tensor  # among the results of all splits, which are [splits, rows]
    live: tl.tensor  # whether each row exists
    token: tl.tensor  # of each row, in the batch
    head: tl.tensor  # each row's query head
    position: tl.tensor  # of each row's token, in its context
    seen_by_all: tl.tensor  # tokens of the context that the first row sees
    length: tl.tensor  # and that the last one sees, or 0 if the block has no rows


@triton.jit
def _row_of(token: int, head: int, tokens: int, LAYER: tl.constexpr) -> tl.tensor:
    return (head // LAYER.group * tokens + token).to(tl.int64) * LAYER.group + head % LAYER.group


@triton.jit
def prepare_kernel(
    queries: tl.tensor,  # [tokens, heads, head_size]
    directions: tl.tensor,  # float16 [rows, width]
    sizes: tl.tensor,  # [rows]
    strides: tl.tuple,
    scale: float,
    ROTATE: tl.constexpr,
    KEY_ORDER: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """bfloat16 and rotated queries can lie outside float16's range, so each is split into a direction and a size."""
    if LAYER.overlap:
        gdc_launch_dependents()
    token, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, LAYER.width)[None, :]
    element = KEY_ORDER(column, LAYER)
    at = queries + token.to(tl.int64) * strides[0] + head * strides[1]
    query = tl.load(at + element, mask=element < LAYER.head_size, other=0).to(tl.float32)
    if ROTATE:  # the order only permutes the bits of the indices, which the transform commutes with
        query = hadamard(query)
    size = tl.maximum(tl.max(tl.abs(query)), 1e-30)
    row = _row_of(token, head, tl.num_programs(0), LAYER)
    tl.store(directions + row * LAYER.width + column, query / size)
    tl.store(sizes + row, size * scale * LOG2_E)


@triton.jit
def locate(
    query_starts: tl.tensor, lengths: tl.tensor, request: int, tokens: int, LAYER: tl.constexpr, ROWS: tl.constexpr
) -> Block:
    """Find this program's rows. The grid is [KV heads x blocks of rows, splits, requests]."""
    blocks = tl.num_programs(0) // LAYER.kv_heads
    kv_head = tl.program_id(0) // blocks
    skipped = (blocks - 1 - tl.program_id(0) % blocks) * ROWS  # the rows with the most work start first
    first = tl.load(query_starts + request).to(tl.int32)
    count = tl.load(query_starts + request + 1).to(tl.int32) - first
    cached = tl.load(lengths + request).to(tl.int32) - count
    first_row = _row_of(first, kv_head * LAYER.group, tokens, LAYER) + skipped
    row = skipped + tl.arange(0, ROWS)
    length = cached + tl.minimum(tl.cdiv(skipped + ROWS, LAYER.group), count)
    return Block(
        kv_head=kv_head,
        first_row=first_row,
        first_result=first_row + tl.program_id(1).to(tl.int64) * tokens * (LAYER.kv_heads * LAYER.group),
        live=tl.arange(0, ROWS) < count * LAYER.group - skipped,
        token=first + row // LAYER.group,
        head=kv_head * LAYER.group + row % LAYER.group,
        position=cached + row // LAYER.group,
        seen_by_all=cached + skipped // LAYER.group + 1,
        length=tl.where(skipped < count * LAYER.group, length, 0),
    )


@triton.jit
def own_split(start: int, end: int, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the tokens from `start` to `end`, in whole tiles. It may be empty."""
    span = tl.cdiv(tl.cdiv(tl.maximum(end - start, 0), tl.num_programs(1)), TILE) * TILE
    start += tl.program_id(1) * span
    return start, tl.minimum(start + span, end)


@triton.jit
def _wait_for_prepare(LAYER: tl.constexpr) -> None:
    """What a program does before this may overlap with `prepare_kernel`. Every program has to pass here."""
    if LAYER.overlap:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def load_queries(
    directions: tl.tensor, sizes: tl.tensor, block: Block, LAYER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[rows, width] directions and their sizes."""
    _wait_for_prepare(LAYER)
    row, column = tl.arange(0, block.live.shape[0]), tl.arange(0, LAYER.width)
    at = directions + block.first_row * LAYER.width + row[:, None] * LAYER.width + column[None, :]
    return tl.load(at, block.live[:, None], other=0), tl.load(sizes + block.first_row + row, block.live, other=0)


@triton.jit
def adjust(
    scores: tl.tensor,
    position: tl.tensor,  # of the queries
    head: tl.tensor,
    index: tl.tensor,  # of the keys
    near_the_end: tl.tensor,  # whether a key may lie after a query
    slopes: tl.tensor | None,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """Apply the layer's scoring options, and hide what a query must not see."""
    if LAYER.soft_cap is not None:
        scores = (2 * tl.sigmoid(scores * (2 / LOG2_E / LAYER.soft_cap)) - 1) * (LOG2_E * LAYER.soft_cap)
    if slopes is not None:
        scores -= tl.load(slopes + head) * LOG2_E * (position - index)
    if LAYER.window is not None:
        scores = tl.where(position - index < LAYER.window, scores, -float("inf"))
    if near_the_end:
        scores = tl.where(index <= position, scores, -float("inf"))
    return scores


@triton.jit
def split_places(
    partials: tl.tensor, log_sums: tl.tensor, block: Block, LAYER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to this program's results: [rows, width] outputs, and the log-sum-exp of each row's scores."""
    row, column = tl.arange(0, block.live.shape[0]), tl.arange(0, LAYER.width)
    partials += block.first_result * LAYER.width
    return partials + row[:, None] * LAYER.width + column[None, :], log_sums + block.first_result + row


@triton.jit
def store_split(
    partials: tl.tensor,
    log_sums: tl.tensor,
    block: Block,
    best: tl.tensor,  # the score whose weight is 1
    total: tl.tensor,  # of the weights
    output: tl.tensor,  # [rows, width]: the weighted sum of the values
    LAYER: tl.constexpr,
) -> None:
    outputs_at, logs_at = split_places(partials, log_sums, block, LAYER)
    total = tl.maximum(total, 1e-30)
    tl.store(logs_at, best + tl.log2(total), block.live)
    tl.store(outputs_at, output * (1 / total)[:, None], block.live[:, None])


@triton.jit
def store_empty_split(log_sums: tl.tensor, block: Block, LAYER: tl.constexpr) -> None:
    _wait_for_prepare(LAYER)
    tl.store(log_sums + block.first_result + tl.arange(0, block.live.shape[0]), NO_SCORE, block.live)


@triton.jit(do_not_specialize=["first_token", "tokens", "splits"])
def merge_kernel(
    partials: tl.tensor,  # [splits, rows, width]
    log_sums: tl.tensor,  # [splits, rows]
    sinks: tl.tensor | None,
    live_tokens: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    first_token: int,
    tokens: int,
    splits: int,
    VALUE_ORDER: tl.constexpr,
    LAYER: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Weigh the splits of one row by their log-sum-exps. A split that saw nothing has written no output."""
    token, head = first_token + tl.program_id(0), tl.program_id(1)
    live = token < tl.load(live_tokens)
    if LAYER.overlap:
        gdc_wait()
    if not live:
        return
    split, column = tl.arange(0, DEPTH), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    partial = _row_of(token, head, tokens, LAYER) + split.to(tl.int64) * tokens * tl.num_programs(1)
    logs = tl.load(log_sums + partial, mask=split < splits, other=NO_SCORE)
    outputs = tl.load(partials + partial[:, None] * LAYER.width + column[None, :], (logs > NO_SCORE)[:, None], other=0)
    best = tl.max(logs, axis=0)
    weights = tl.exp2(logs - best)
    total = tl.sum(weights, axis=0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - best)
    merged = tl.sum(outputs * weights[:, None], axis=0) / total
    element = column if VALUE_ORDER is None else VALUE_ORDER(column, LAYER)
    tl.store(out + token.to(tl.int64) * strides[0] + head * strides[1] + element, merged, element < LAYER.head_size)
