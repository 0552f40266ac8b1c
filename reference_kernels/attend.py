"""The kernels of an attention call: prepare the queries, attend to each split of the context, merge the splits."""

import math

import triton
import triton.language as tl

from reference_kernels import unpack
from reference_kernels.rotate import hadamard

NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two of them is not NaN
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2
RUN = tl.constexpr(16)  # tokens that always share a page


@triton.jit
def prepare_kernel(
    queries: tl.tensor,  # [tokens, heads, D]
    directions: tl.tensor,  # float16 [tokens, heads, WIDTH]
    sizes: tl.tensor,  # [tokens, heads]
    strides: tl.tuple,
    scale: float,
    D: tl.constexpr,
    ROTATE: tl.constexpr,
    KEY_BITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """bfloat16 and rotated queries can lie outside float16's range, so each is split into a direction and a size."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = unpack.key_columns(KEY_BITS, WIDTH)[None, :]
    query = tl.load(queries + token * strides[0] + head * strides[1] + column, mask=column < D, other=0).to(tl.float32)
    if ROTATE:  # the order of the columns only permutes the bits of their indices, which the transform commutes with
        query = hadamard(query)
    size = tl.maximum(tl.max(tl.abs(query)), 1e-30)
    row = token * tl.num_programs(1) + head
    tl.store(directions + row * WIDTH + tl.arange(0, WIDTH)[None, :], query / size)
    tl.store(sizes + row, size * scale * LOG2_E)


@triton.jit
def slot_offsets(
    pages: tl.tensor, start: int, end: int, page_stride: int, TOKEN: tl.constexpr, PAGE: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """The offsets of N tokens. Runs beyond the end repeat the last one, so that codes need no mask."""
    run = tl.minimum(tl.arange(0, N // RUN) + start // RUN, (end - 1) // RUN)
    page = tl.load(pages + run // (PAGE // RUN)).to(tl.int64)
    first = page * page_stride + run % (PAGE // RUN) * (RUN * TOKEN)
    return tl.reshape(first[:, None] + tl.arange(0, RUN)[None, :] * TOKEN, (N,))


@triton.jit
def _key_scores(key: tl.tensor, norm: tl.tensor, query: tl.tensor, BITS: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """[tokens, rows]: the dot products of keys and query directions."""
    WIDTH: tl.constexpr = query.shape[0]
    if BITS == 8:
        return tl.dot(key, query) * unpack.E4M3_UNIT
    # Norm correction. A thread adds four squares from one word, which float16 can take, and a tensor core the rest.
    left, right = tl.split(tl.permute(tl.reshape(key, (key.shape[0], 2, 2, WIDTH // 4)), (0, 3, 1, 2)))
    a, b = tl.split(left)
    c, d = tl.split(right)
    ones = tl.broadcast_to((tl.arange(0, WIDTH // 4) < D // 4).to(tl.float16)[:, None], (WIDTH // 4, query.shape[1]))
    squares = tl.dot(a * a + b * b + c * c + d * d, ones)
    return tl.dot(key, query) * tl.rsqrt(squares) * norm[:, None]


@triton.jit(do_not_specialize=["table_stride"])
def attend_kernel(
    directions: tl.tensor,
    sizes: tl.tensor,
    cache: tl.tensor,  # as uint16, which is also the unit of its strides and of the fields' places
    block_table: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    slopes: tl.tensor | None,
    partials: tl.tensor,  # [tokens, heads, splits, D]
    log_sums: tl.tensor,  # [tokens, heads, splits]
    page_stride: int,
    table_stride: int,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    D: tl.constexpr,
    LEVELS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    NORM_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    STEP_AT: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program takes ROWS (token, query head) pairs that share a KV head through one split of the context.

    Both products are transposed, because the right operand is the one of which a tensor core takes just 8 columns.
    """
    kv_head, first_pair = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    split, splits, request = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    first = tl.load(query_starts + request)
    count = (tl.load(query_starts + request + 1) - first).to(tl.int32)
    cached = tl.load(lengths + request).to(tl.int32) - count
    if first_pair >= count * GROUP:
        return

    pair, column = first_pair + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row = (first + token).to(tl.int64) * (KV_HEADS * GROUP) + head
    query = tl.trans(tl.load(directions + row[:, None] * WIDTH + column, mask=(token < count)[:, None], other=0))
    size = tl.load(sizes + row, mask=token < count, other=0)

    length = cached + tl.minimum(tl.cdiv(first_pair + ROWS, GROUP), count)  # as the last row sees it
    span = tl.cdiv(tl.cdiv(length, splits), TILE) * TILE
    end = tl.minimum((split + 1) * span, length)
    pages = block_table + request.to(tl.int64) * table_stride
    cache += kv_head * HEAD_STRIDE
    TOP: tl.constexpr = 2**VALUE_BITS - 1

    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    output = tl.zeros((WIDTH, ROWS), tl.float32)
    total = tl.zeros((TILE, ROWS), tl.float32)  # these two are summed over the tile only at the end
    common = tl.zeros((TILE, ROWS), tl.float32)
    for start in range(split * span, end, TILE):
        # The order of the loads is tuned: see docs/backend.md.
        at = cache + slot_offsets(pages, start, end, page_stride, TOKEN_STRIDE, PAGE, TILE)
        index = start + tl.arange(0, TILE)
        live = index < end
        norm = unpack.scalars(at + NORM_AT, live)
        step, minimum = unpack.scalars(at + STEP_AT, live), unpack.scalars(at + STEP_AT + 1, live)
        key = unpack.keys(at, LEVELS, KEY_BITS, D, WIDTH)
        codes = unpack.values(at + VALUES_AT, VALUE_BITS, D, WIDTH)
        scores = _key_scores(key, norm, query, KEY_BITS, D) * size[None, :]
        unpack.prefetch(
            cache + slot_offsets(pages, start + TILE, end, page_stride, TOKEN_STRIDE, PAGE, TILE), STEP_AT + 1
        )

        age = (cached + token)[None, :] - index[:, None]
        visible = index[:, None] <= (cached + token)[None, :]
        if SOFT_CAP is not None:
            scores = (2 * tl.sigmoid(scores * (2 / LOG2_E / SOFT_CAP)) - 1) * (LOG2_E * SOFT_CAP)
        if slopes is not None:
            scores -= tl.load(slopes + head)[None, :] * LOG2_E * age
        if WINDOW is not None:
            visible &= age < WINDOW
        scores = tl.where(visible, scores, -float("inf"))

        # The step goes into the weight, so that codes need no scaling, and into the running maximum, so that the
        # largest such weight is 1 and float16 holds them well.
        new_best = tl.maximum(best, tl.max(scores + tl.log2(step + 2**-24)[:, None], axis=0))
        weights, decay = tl.exp2(scores - new_best[None, :]), tl.exp2(best - new_best)[None, :]
        best = new_best
        rounded = (weights * step[:, None]).to(tl.float16)
        total = total * decay + weights

        # What all elements share. A value is `base`, the point of its range nearest to zero, plus some steps. Only
        # the steps get the rounded weight, so the error is never larger than that of rounding the value itself.
        base = tl.minimum(tl.maximum(minimum, 0), minimum + TOP * step)
        steps_to_middle = TOP / 2 - (base - minimum) / tl.maximum(step, 2**-24)
        common = common * decay + weights * base[:, None] + rounded.to(tl.float32) * steps_to_middle[:, None]
        output = tl.dot(codes, rounded, output * decay)

    weight = tl.maximum(tl.sum(total, axis=0), 1e-30)
    partial = row * splits + split
    tl.store(log_sums + partial, best + tl.log2(weight), mask=token < count)
    if split * span < end:
        output = (output * unpack.CODE_UNIT + tl.sum(common, axis=0)[None, :]) * (1 / weight)[None, :]
        inside = (token < count)[:, None] & (column < D)
        tl.store(partials + partial[:, None] * D + column, unpack.sort_values(output), mask=inside)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partials: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor | None,
    live_tokens: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    splits: int,
    D: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Weigh the splits of one token and head by their log-sum-exps. A split that saw nothing has written no output."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if token >= tl.load(live_tokens):
        return
    split, column = tl.arange(0, DEPTH), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    partial = (token * tl.num_programs(1) + head) * splits + split
    logs = tl.load(log_sums + partial, mask=split < splits, other=NO_SCORE)
    written = (logs > NO_SCORE)[:, None] & (column < D)[None, :]
    outputs = tl.load(partials + partial[:, None] * D + column[None, :], mask=written, other=0)
    best = tl.max(logs, axis=0)
    weights = tl.exp2(logs - best)
    total = tl.sum(weights, axis=0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - best)
    merged = tl.sum(outputs * weights[:, None], axis=0) / total
    tl.store(out + token * strides[0] + head * strides[1] + column, merged, mask=column < D)
