"""Attention from the packed cache for few query rows, as in a decode. Codes go from registers to the tensor cores."""

import triton
import triton.language as tl

from reference_kernels import paging, rows, unpack
from reference_kernels.rows import NO_SCORE
from reference_kernels.words import E4M3_UNIT

SLACK = tl.constexpr(8.0)  # a weight may grow to 2^8 before the running maximum has to follow


@triton.jit
def _key_scores(key: tl.tensor, norm: tl.tensor, query: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """[tokens, rows]: the dot products of keys and query directions."""
    QUARTER: tl.constexpr = LAYER.width // 4
    if LAYER.key_bits == 8:
        return tl.dot(key, query) * E4M3_UNIT
    # Norm correction. A thread adds four squares from one word, which float16 can take, and a tensor core the rest.
    left, right = tl.split(tl.permute(tl.reshape(key, (key.shape[0], 2, 2, QUARTER)), (0, 3, 1, 2)))
    a, b = tl.split(left)
    c, d = tl.split(right)
    ones = (tl.arange(0, QUARTER) < LAYER.head_size // 4).to(tl.float16)
    squares = tl.dot(a * a + b * b + c * c + d * d, tl.broadcast_to(ones[:, None], (QUARTER, query.shape[1])))
    return tl.dot(key, query) * tl.rsqrt(squares) * norm[:, None]


@triton.jit
def _exponent(x: tl.tensor) -> tl.tensor:
    """The base-2 logarithm of a positive number, rounded up, and far cheaper than `tl.log2`."""
    return (x.to(tl.int32, bitcast=True) >> 23).to(tl.float32) - 126


@triton.jit(do_not_specialize=["table_stride", "tokens"])
def attend_kernel(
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
    """One program takes ROWS rows through one split of the context.

    Both products are transposed, because the right operand is the one of which a tensor core takes just 8 columns.
    """
    WIDTH: tl.constexpr = LAYER.width
    request = tl.program_id(2)
    block = rows.locate(query_starts, lengths, request, tokens, LAYER, ROWS)
    begin, end = rows.own_split(0, block.length, TILE)
    if begin >= end:
        rows.store_empty_split(log_sums, block, LAYER)
        return

    # Loads run ahead of their use: the keys by one tile, and the pages by two.
    blocks, cache = block_table + request.to(tl.int64) * table_stride, cache + block.kv_head * LAYER.head_stride
    pages = paging.load_pages(blocks, begin, end, LAYER, TILE)
    next_pages = paging.load_pages(blocks, begin + TILE, end, LAYER, TILE)
    first_at = tl.ravel(paging.slots(cache, pages, begin, page_stride, LAYER))
    paging.prefetch(first_at, LAYER)
    paging.prefetch(paging.slots(cache, next_pages, begin + TILE, page_stride, LAYER), LAYER)
    query, size = rows.load_queries(directions, sizes, block, LAYER)
    query = tl.trans(query)
    key_words = unpack.load_words(first_at, LAYER.key_bits, LAYER)

    TOP: tl.constexpr = 2**LAYER.value_bits - 1
    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    output = tl.zeros((WIDTH, ROWS), tl.float32)
    total = tl.zeros((TILE, ROWS), tl.float32)  # these two are summed over the tile only at the end
    common = tl.zeros((TILE, ROWS), tl.float32)
    for start in range(begin, end, TILE):
        at = tl.ravel(paging.slots(cache, pages, start, page_stride, LAYER))
        pages, next_pages = next_pages, paging.load_pages(blocks, start + 2 * TILE, end, LAYER, TILE)
        index = start + tl.arange(0, TILE)
        norm = paging.load_scalars(at + LAYER.norm_at, index < end)
        step = paging.load_scalars(at + LAYER.step_at, index < end)
        minimum = paging.load_scalars(at + LAYER.minimum_at, index < end)
        scores = _key_scores(unpack.keys(key_words, LAYER), norm, query, LAYER) * size[None, :]

        value_words = unpack.load_words(at + LAYER.values_at, LAYER.value_bits, LAYER)
        next_at = tl.ravel(paging.slots(cache, pages, start + TILE, page_stride, LAYER))
        key_words = unpack.load_words(next_at, LAYER.key_bits, LAYER)
        paging.prefetch(paging.slots(cache, next_pages, start + 2 * TILE, page_stride, LAYER), LAYER)
        scores = rows.adjust(scores, block.position[None, :], block.head[None, :], index[:, None], True, slopes, LAYER)

        # The step goes into the weight, so that codes need no scaling, and into the running maximum, so that the
        # largest such weight is near 1 and float16 holds them well.
        stepped = scores + _exponent(step + 2**-24)[:, None]
        if tl.max(stepped - best[None, :]) > SLACK:
            new_best = tl.maximum(best, tl.max(stepped, axis=0))
            decay = tl.exp2(best - new_best)[None, :]
            best, total, common, output = new_best, total * decay, common * decay, output * decay
        weights = tl.exp2(scores - best[None, :])
        rounded = (weights * step[:, None]).to(tl.float16)
        total += weights

        # What all elements share. A value is `base`, the point of its range nearest to zero, plus some steps. Only
        # the steps get the rounded weight, so the error is never larger than that of rounding the value itself.
        base = tl.minimum(tl.maximum(minimum, 0), minimum + TOP * step)
        steps_to_middle = TOP / 2 - (base - minimum) / tl.maximum(step, 2**-24)
        common += weights * base[:, None] + rounded.to(tl.float32) * steps_to_middle[:, None]
        output = tl.dot(unpack.values(value_words, LAYER), rounded, output)

    output = output * unpack.CODE_UNIT + tl.sum(common, axis=0)[None, :]
    rows.store_split(partials, log_sums, block, best, tl.sum(total, axis=0), tl.trans(output), LAYER)
