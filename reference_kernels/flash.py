"""Flash attention for many query rows, over tiles of float16 keys and values in shared memory.

A verify step unpacks each tile as it goes. A prompt has many blocks of rows, so its context is unpacked beforehand.
"""

import triton
import triton.language as tl

from reference_kernels import paging, rows, tiles
from reference_kernels.paging import RUN
from reference_kernels.rotate import hadamard
from reference_kernels.rows import NO_SCORE, Block
from reference_kernels.tiles import LARGEST

HEADROOM = tl.constexpr(15.0)  # the largest weight is 2^15, not 1, so that float16 keeps smaller ones beside it


@triton.jit
def _add_tile(
    scores: tl.tensor,
    value: tl.tensor,
    start: int,
    token: tl.tensor,  # which token after `start` each key is
    block: Block,
    slopes: tl.tensor | None,
    best: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    LAYER: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Take one more tile into the running softmax."""
    position, near_the_end = (block.position - start)[:, None], start + token.shape[0] > block.seen_by_all
    scores = rows.adjust(scores, position, block.head[:, None], token[None, :], near_the_end, slopes, LAYER)
    peak = tl.max(scores, axis=1)
    peak -= tl.where(tl.abs(peak) < 2**20, HEADROOM, 0)  # beside a huge score, the headroom could round up
    new_best = tl.maximum(best, peak)
    weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
    total = total * decay + tl.sum(weights, axis=1)
    return new_best, total, tl.dot(weights.to(tl.float16), value, output * decay[:, None])


@triton.jit(do_not_specialize=["table_stride", "tokens"])
def verify_kernel(
    directions: tl.tensor,
    sizes: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    slopes: tl.tensor | None,
    partials: tl.tensor,
    log_sums: tl.tensor,
    page_stride: int,
    table_stride: int,
    tokens: int,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program takes ROWS rows through one split of the packed context."""
    WIDTH: tl.constexpr = LAYER.width
    request = tl.program_id(2)
    block = rows.locate(query_starts, lengths, request, tokens, LAYER, ROWS)
    begin, end = rows.own_split(0, block.length, TILE)
    if begin >= end:
        rows.store_empty_split(log_sums, block, LAYER)
        return

    blocks, cache = block_table + request.to(tl.int64) * table_stride, cache + block.kv_head * LAYER.head_stride
    pages = paging.load_pages(blocks, begin, end, LAYER, TILE)
    next_pages = paging.load_pages(blocks, begin + TILE, end, LAYER, TILE)
    paging.prefetch(paging.slots(cache, pages, begin, page_stride, LAYER), LAYER)
    query, size = rows.load_queries(directions, sizes, block, LAYER)
    # A tile takes its tokens from each run in turn, so that all slots of one thread lie in one page.
    token = tl.arange(0, TILE) % (TILE // RUN) * RUN + tl.arange(0, TILE) // (TILE // RUN)

    best, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    output = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(begin, end, TILE):
        at = tl.ravel(tl.trans(paging.slots(cache, pages, start, page_stride, LAYER)))
        pages, next_pages = next_pages, paging.load_pages(blocks, start + 2 * TILE, end, LAYER, TILE)
        packed = tiles.load(at, start + token < end, LAYER)
        key, factor = tiles.keys(packed, LAYER)
        scores = tl.dot(query, tl.trans(key)) * factor[None, :] * size[:, None]
        paging.prefetch(tl.trans(paging.slots(cache, pages, start + TILE, page_stride, LAYER)), LAYER)
        value = tiles.values(packed, LAYER)
        best, total, output = _add_tile(scores, value, start, token, block, slopes, best, total, output, LAYER)
    rows.store_split(partials, log_sums, block, best, total, output, LAYER)


@triton.jit
def _new_vectors(
    vectors: tl.tensor, strides: tl.tuple, token: tl.tensor, new: tl.tensor, element: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    at = vectors + token.to(tl.int64) * strides[0] + tl.program_id(1) * strides[1]
    return tl.load(at[:, None] + element, new[:, None] & (element < LAYER.head_size), other=0).to(tl.float32)


@triton.jit(do_not_specialize=["table_stride", "first_request", "start"])
def unpack_kernel(
    cache: tl.tensor,
    block_table: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    new_keys: tl.tensor | None,  # [tokens, KV heads, head_size], as they were before they were quantized
    new_values: tl.tensor | None,
    scratch: tl.tensor,  # float16 [requests, KV heads, span, key and value, width]
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    page_stride: int,
    table_stride: int,
    first_request: int,
    start: int,
    ROTATE: tl.constexpr,
    LAYER: tl.constexpr,
    PADDING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program unpacks TILE tokens of one KV head, and takes the step's own tokens exact.

    Keys stay rotated, and in `tiles.key_order`. The context is padded to a multiple of PADDING with finite keys and
    zero values, so that it is read with no mask.
    """
    first, kv_head, request = start + tl.program_id(0) * TILE, tl.program_id(1), first_request + tl.program_id(2)
    length = tl.load(lengths + request).to(tl.int32)
    if first >= tl.cdiv(length, PADDING) * PADDING:
        return
    index, column = first + tl.arange(0, TILE), tl.arange(0, LAYER.width)[None, :]
    pages = paging.load_pages(block_table + request.to(tl.int64) * table_stride, first, length, LAYER, TILE)
    at = tl.ravel(paging.slots(cache + kv_head * LAYER.head_stride, pages, first, page_stride, LAYER))
    packed = tiles.load(at, index < length, LAYER)
    levels, factor = tiles.keys(packed, LAYER)
    key, value = (levels * factor[:, None]).to(tl.float16), tiles.sort_values(tiles.values(packed, LAYER))

    if new_keys is not None:
        first_new, end_of_new = tl.load(query_starts + request), tl.load(query_starts + request + 1)
        cached = length - (end_of_new - first_new)
        if first + TILE > cached:
            token, new = first_new + index - cached, (index >= cached) & (index < length)
            exact_key = _new_vectors(new_keys, key_strides, token, new, tiles.key_order(column, LAYER), LAYER)
            exact_value = _new_vectors(new_values, value_strides, token, new, column, LAYER)
            if ROTATE:
                exact_key = hadamard(exact_key)
            key = tl.where(new[:, None], tl.clamp(exact_key, -LARGEST, LARGEST).to(tl.float16), key)
            value = tl.where(new[:, None], tl.clamp(exact_value, -LARGEST, LARGEST).to(tl.float16), value)

    tile = (tl.program_id(2) * LAYER.kv_heads + kv_head) * tl.num_programs(0) + tl.program_id(0)
    places = scratch + (tile * TILE + tl.arange(0, TILE))[:, None] * (2 * LAYER.width) + column
    tl.store(places, key)
    tl.store(places + LAYER.width, value)


@triton.jit(do_not_specialize=["tokens", "first_request", "start", "span"])
def prompt_kernel(
    directions: tl.tensor,
    sizes: tl.tensor,
    scratch: tl.tensor,  # as `unpack_kernel` leaves it
    query_starts: tl.tensor,
    lengths: tl.tensor,
    slopes: tl.tensor | None,
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor | None,
    strides: tl.tuple,
    tokens: int,
    first_request: int,
    start: int,
    span: int,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program takes ROWS rows through one split of the `span` tokens from `start` on.

    It adds them to what the same split of the earlier segments gave. Given `out`, it writes there if its rows see no
    later segment.
    """
    WIDTH: tl.constexpr = LAYER.width
    block = rows.locate(query_starts, lengths, first_request + tl.program_id(2), tokens, LAYER, ROWS)
    begin, end = rows.own_split(start, tl.minimum(start + span, block.length), TILE)
    if begin >= end:
        if start == 0:
            rows.store_empty_split(log_sums, block, LAYER)
        return

    query, size = rows.load_queries(directions, sizes, block, LAYER)
    scratch += (tl.program_id(2) * LAYER.kv_heads + block.kv_head) * span * (2 * WIDTH)
    token = tl.arange(0, TILE)
    places = token[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :]

    best, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    output = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(begin, end, TILE):
        tile = scratch + (first - start) * (2 * WIDTH) + places
        scores = tl.dot(query, tl.trans(tl.load(tile))) * size[:, None]
        value = tl.load(tile + WIDTH)
        best, total, output = _add_tile(scores, value, first, token, block, slopes, best, total, output, LAYER)

    if start > 0:
        outputs_at, logs_at = rows.split_places(partials, log_sums, block, LAYER)
        earlier = tl.load(logs_at, block.live, other=NO_SCORE)
        top = tl.maximum(best, earlier)
        share, earlier_share = tl.exp2(best - top), tl.exp2(earlier - top)
        earlier_output = tl.load(outputs_at, (earlier > NO_SCORE)[:, None], other=0)
        output = output * share[:, None] + earlier_output * earlier_share[:, None]
        best, total = top, total * share + earlier_share
        tl.debug_barrier()  # every thread has read the log-sums before any overwrites them
    if out is not None and start + span >= block.length:
        place, column = block.token.to(tl.int64) * strides[0] + block.head * strides[1], tl.arange(0, WIDTH)[None, :]
        inside = block.live[:, None] & (column < LAYER.head_size)
        tl.store(out + place[:, None] + column, output * (1 / total)[:, None], inside)
    else:
        rows.store_split(partials, log_sums, block, best, total, output, LAYER)
