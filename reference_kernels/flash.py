"""The kernels of a prefill: unpack a segment of the context into float16, then run flash attention over it."""

import triton
import triton.language as tl

from reference_kernels import unpack
from reference_kernels.attend import LOG2_E, NO_SCORE, slot_offsets
from reference_kernels.formats import FP16_MAX

LARGEST = tl.constexpr(FP16_MAX)
HEADROOM = tl.constexpr(15.0)  # the largest weight is 2^15, not 1, so that float16 keeps smaller ones beside it


@triton.jit(do_not_specialize=["table_stride", "first_request", "start"])
def unpack_kernel(
    cache: tl.tensor,  # as uint16, which is also the unit of its strides and of the fields' places
    block_table: tl.tensor,
    lengths: tl.tensor,
    scratch: tl.tensor,  # float16 [requests, KV heads, span, key and value, WIDTH]
    page_stride: int,
    table_stride: int,
    first_request: int,
    start: int,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    D: tl.constexpr,
    LEVELS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    NORM_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    STEP_AT: tl.constexpr,
    PADDING: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program unpacks TILE tokens of one KV head. Keys stay rotated, and in `unpack.key_columns` order.

    The context is padded to a multiple of PADDING with finite keys and zero values, so that it is read with no mask.
    """
    first, kv_head, request = start + tl.program_id(0) * TILE, tl.program_id(1), first_request + tl.program_id(2)
    length = tl.load(lengths + request).to(tl.int32)
    if first >= tl.cdiv(length, PADDING) * PADDING:
        return
    pages = block_table + request.to(tl.int64) * table_stride
    at = cache + kv_head * HEAD_STRIDE + slot_offsets(pages, first, length, page_stride, TOKEN_STRIDE, PAGE, TILE)
    live = first + tl.arange(0, TILE) < length

    key = unpack.keys(at, LEVELS, KEY_BITS, D, WIDTH).to(tl.float32)
    if KEY_BITS == 8:
        key *= unpack.E4M3_UNIT
    else:  # norm correction
        squares = tl.where(unpack.key_columns(KEY_BITS, WIDTH)[None, :] < D, key * key, 0)
        key *= (unpack.scalars(at + NORM_AT, live) * tl.rsqrt(tl.sum(squares, axis=1)))[:, None]

    codes = unpack.sort_values(unpack.values(at + VALUES_AT, VALUE_BITS, D, WIDTH)).to(tl.float32)
    codes = codes * unpack.CODE_UNIT + (2**VALUE_BITS - 1) / 2
    step, minimum = unpack.scalars(at + STEP_AT, live), unpack.scalars(at + STEP_AT + 1, live)
    value = tl.minimum(minimum[:, None] + step[:, None] * codes, LARGEST)  # a step that was rounded up can overshoot

    tile = (tl.program_id(2) * tl.num_programs(1) + kv_head) * tl.num_programs(0) + tl.program_id(0)
    places = scratch + (tile * TILE + tl.arange(0, TILE))[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :]
    tl.store(places, key)
    tl.store(places + WIDTH, value)


@triton.jit(do_not_specialize=["first_request", "start", "span"])
def flash_kernel(
    directions: tl.tensor,
    sizes: tl.tensor,
    scratch: tl.tensor,  # as `unpack_kernel` leaves it
    query_starts: tl.tensor,
    lengths: tl.tensor,
    slopes: tl.tensor | None,
    sinks: tl.tensor | None,
    partials: tl.tensor,  # [tokens, heads, D]: attention over the segments so far
    log_sums: tl.tensor,  # [tokens, heads]
    out: tl.tensor,
    strides: tl.tuple,
    first_request: int,
    start: int,
    span: int,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program takes ROWS (token, query head) pairs that share a KV head through `span` tokens from `start` on.

    It adds them to what the earlier segments gave, and writes `out` if its rows see no later one.
    """
    first_pair = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # the rows with the most work start first
    kv_head, request = tl.program_id(1), first_request + tl.program_id(2)
    first = tl.load(query_starts + request)
    count = (tl.load(query_starts + request + 1) - first).to(tl.int32)
    cached = tl.load(lengths + request).to(tl.int32) - count
    length = cached + tl.minimum(tl.cdiv(first_pair + ROWS, GROUP), count)  # as the last row sees it
    if first_pair >= count * GROUP or start >= length:
        return

    pair, column = first_pair + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    live = token < count
    row = (first + token).to(tl.int64) * (tl.num_programs(1) * GROUP) + head
    query = tl.load(directions + row[:, None] * WIDTH + column, mask=live[:, None], other=0)
    size = tl.load(sizes + row, mask=live, other=0)
    scratch += (tl.program_id(2) * tl.num_programs(1) + kv_head) * span * (2 * WIDTH)
    places = tl.arange(0, TILE)[:, None] * (2 * WIDTH) + column

    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    output = tl.zeros((ROWS, WIDTH), tl.float32)
    for offset in range(0, tl.minimum(span, length - start), TILE):
        tile = scratch + offset * (2 * WIDTH) + places
        scores = tl.dot(query, tl.trans(tl.load(tile))) * size[:, None]
        position, index = (cached + token - start - offset)[:, None], tl.arange(0, TILE)[None, :]  # within the tile
        age = position - index
        if SOFT_CAP is not None:
            scores = (2 * tl.sigmoid(scores * (2 / LOG2_E / SOFT_CAP)) - 1) * (LOG2_E * SOFT_CAP)
        if slopes is not None:
            scores -= tl.load(slopes + head)[:, None] * LOG2_E * age
        if WINDOW is not None:
            scores = tl.where(age < WINDOW, scores, -float("inf"))
        scores = tl.where(index <= position, scores, -float("inf"))

        peak = tl.max(scores, axis=1)
        peak -= tl.where(tl.abs(peak) < 2**20, HEADROOM, 0)  # beside a huge score, the headroom could round up
        new_best = tl.maximum(best, peak)
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best = new_best
        total = total * decay + tl.sum(weights, axis=1)
        output = tl.dot(weights.to(tl.float16), tl.load(tile + WIDTH), output * decay[:, None])

    earlier = tl.full((ROWS,), NO_SCORE, tl.float32)
    if start > 0:
        earlier = tl.load(log_sums + row, mask=live, other=NO_SCORE)
    elif sinks is not None:  # a sink counts as an earlier segment whose values are zero
        earlier = tl.load(sinks + head) * LOG2_E
    top = tl.maximum(best, earlier)
    share, earlier_share = tl.exp2(best - top), tl.exp2(earlier - top)
    total = total * share + earlier_share
    output *= (share / total)[:, None]
    inside = live[:, None] & (column < D)
    partial = partials + row[:, None] * D + column
    if start > 0:
        output += tl.load(partial, mask=inside, other=0) * (earlier_share / total)[:, None]
    if start + span < length:
        tl.store(partial, output, mask=inside)
        tl.store(log_sums + row, top + tl.log2(total), mask=live)
    else:
        place = (first + token).to(tl.int64) * strides[0] + head * strides[1]
        tl.store(out + place[:, None] + column, output, mask=inside)
