"""Attention straight from the packed cache. The plain version is `oracle.attention` over `oracle.decode`.

One kernel serves decode, verify and prefill rows alike. It takes every length from the device, so a
captured launch stays right when lengths and block tables change.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from reference_kernels import formats
from reference_kernels.formats import SlotFormat
from reference_kernels.oracle import Scoring
from reference_kernels.tables import tables

FP16_MAX = tl.constexpr(formats.FP16_MAX)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two of them is not NaN


@triton.jit
def _read_codes(at: tl.tensor, live: tl.tensor, BITS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Unpack a row of codes from each address. Eight codes fill BITS bytes."""
    group = tl.arange(0, WIDTH // 8)[None, :]
    words = tl.zeros((at.shape[0], WIDTH // 8), tl.int32)
    for byte in tl.static_range(BITS):
        data = tl.load(at[:, None] + group * BITS + byte, mask=live[:, None] & (group < D // 8), other=0)
        words |= data.to(tl.int32) << (8 * byte)
    shifts = tl.arange(0, 8) * BITS
    return tl.reshape((words[:, :, None] >> shifts[None, None, :]) & (2**BITS - 1), (at.shape[0], WIDTH))


@triton.jit
def _read_half(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    low = tl.load(at, mask=live, other=0).to(tl.uint16)
    high = tl.load(at + 1, mask=live, other=0).to(tl.uint16)
    return (low | (high << 8)).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_e4m3(data: tl.tensor) -> tl.tensor:
    bits = data.to(tl.uint16)
    return (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256


@triton.jit(do_not_specialize=["tiles", "table_stride"])
def _attend_kernel(
    queries: tl.tensor,  # [tokens, heads, D], already rotated unless KEY_BITS is 8
    cache: tl.tensor,
    block_table: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    levels: tl.tensor,
    slopes: tl.tensor | None,
    partials: tl.tensor,  # [tokens, heads, splits, D + 1]: each split's output, then its log-sum-exp
    scale: float,
    tiles: int,
    page_stride: int,
    token_stride: int,
    head_stride: int,
    table_stride: int,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    D: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    NORM_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    STEP_AT: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program takes ROWS (token, query head) pairs that share a KV head through one split of the context."""
    request, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - first
    length = tl.load(lengths + request).to(tl.int32)
    if tile * ROWS >= count * GROUP:
        return

    pair = tile * ROWS + tl.arange(0, ROWS)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row = (first + token).to(tl.int64) * tl.num_programs(1) * GROUP + head
    position = length - count + token
    column = tl.arange(0, WIDTH)[None, :]
    inside = (token < count)[:, None] & (column < D)

    # bfloat16 and rotated queries can lie outside float16's range, so each row goes in at unit size.
    query = tl.load(queries + row[:, None] * D + column, mask=inside, other=0).to(tl.float32)
    size = tl.maximum(tl.max(tl.abs(query), axis=1), 1e-30)
    query = (query / size[:, None]).to(tl.float16)

    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    output = tl.zeros((ROWS, WIDTH), tl.float32)
    span = tl.cdiv(tl.cdiv(length, splits), TILE) * TILE
    end = tl.minimum((split + 1) * span, length)
    for start in range(split * span, end, TILE):
        index = start + tl.arange(0, TILE)
        live = index < end
        page = tl.load(block_table + request * table_stride + index // PAGE, mask=live, other=0).to(tl.int64)
        at = cache + page * page_stride + (index % PAGE) * token_stride + kv_head * head_stride

        if KEY_BITS == 8:
            key = _from_e4m3(tl.load(at[:, None] + column, mask=live[:, None] & (column < D), other=0))
            scores = tl.dot(query, tl.trans(key))
        else:
            key = tl.load(levels + _read_codes(at, live, KEY_BITS, D, WIDTH), mask=column < D, other=0)
            squares = tl.sum(key.to(tl.float32) * key.to(tl.float32), axis=1)
            scores = tl.dot(query, tl.trans(key)) * (_read_half(at + NORM_AT, live) / tl.sqrt(squares))[None, :]
        scores *= (size * scale)[:, None]

        age = position[:, None] - index[None, :]
        visible = live[None, :] & (age >= 0)
        if SOFT_CAP is not None:
            scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)
        if slopes is not None:
            scores -= tl.load(slopes + head)[:, None] * age
        if WINDOW is not None:
            visible &= age < WINDOW

        new_best = tl.maximum(best, tl.max(tl.where(visible, scores, NO_SCORE), axis=1))
        weights = tl.exp(tl.where(visible, scores - new_best[:, None], NO_SCORE))
        decay = tl.exp(best - new_best)
        best = new_best

        codes = _read_codes(at + VALUES_AT, live, VALUE_BITS, D, WIDTH)
        value = codes * _read_half(at + STEP_AT, live)[:, None] + _read_half(at + STEP_AT + 2, live)[:, None]
        value = tl.minimum(value, FP16_MAX).to(tl.float16)
        output = output * decay[:, None] + tl.dot(weights.to(tl.float16), value)
        total = total * decay + tl.sum(weights, axis=1)

    total = tl.maximum(total, 1)  # the best score weighs 1, so this changes only a split that saw nothing
    partial = partials + (row * splits + split) * (D + 1)
    tl.store(partial[:, None] + column, output / total[:, None], mask=inside)
    tl.store(partial + D, best + tl.log(total), mask=token < count)


@triton.jit
def _merge_kernel(
    partials: tl.tensor,
    sinks: tl.tensor | None,
    live_tokens: tl.tensor,
    out: tl.tensor,
    token_stride: int,
    head_stride: int,
    SPLITS: tl.constexpr,
    D: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Weigh the splits of one token and head by their log-sum-exps."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if token >= tl.load(live_tokens):
        return
    split, column = tl.arange(0, DEPTH), tl.arange(0, WIDTH)
    partial = partials + ((token * tl.num_programs(1) + head) * SPLITS + split) * (D + 1)
    log_sums = tl.load(partial + D, mask=split < SPLITS, other=NO_SCORE)
    outputs = tl.load(
        partial[:, None] + column[None, :], mask=(split < SPLITS)[:, None] & (column < D)[None, :], other=0
    )
    best = tl.max(log_sums, axis=0)
    weights = tl.exp(log_sums - best)
    total = tl.sum(weights, axis=0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head) - best)
    merged = tl.sum(outputs * weights[:, None], axis=0) / total
    tl.store(out + token * token_stride + head * head_stride + column, merged, mask=column < D)


@dataclass(frozen=True)
class Requests:
    """A batch. Request i owns query tokens `query_starts[i]` up to `query_starts[i + 1]`."""

    query_starts: Tensor  # [requests + 1]
    lengths: Tensor  # [requests], new tokens included
    block_table: Tensor  # [requests, pages]
    max_query_len: int  # an upper bound; it only sizes the grid


def workspace_floats(tokens: int, heads: int, head_size: int, splits: int) -> int:
    return tokens * heads * splits * (head_size + 1)


class PagedAttention:
    """Causal attention of new tokens over a cache that already holds them."""

    def __init__(self, fmt: SlotFormat, scoring: Scoring, device: torch.device, max_splits: int = 32) -> None:
        self.fmt, self.scoring, self.max_splits = fmt, scoring, max_splits
        self.tables = tables(fmt, device)
        self.slopes = torch.tensor(scoring.alibi_slopes, device=device) if scoring.alibi_slopes else None
        self.sinks = torch.tensor(scoring.sinks, device=device) if scoring.sinks else None

    def __call__(self, queries: Tensor, cache: Tensor, requests: Requests, workspace: Tensor, out: Tensor) -> None:
        """Fill `out`, shaped like `queries`. The context is split as many ways as the float32 workspace can hold."""
        fmt = self.fmt
        tokens, heads, _ = queries.shape
        _, page_size, kv_heads, _ = cache.shape
        splits = min(self.max_splits, len(workspace) // workspace_floats(tokens, heads, fmt.head_size, 1))
        if splits == 0:
            raise ValueError(f"the workspace is too small for {tokens} query tokens")
        if not fmt.fp8_keys:
            queries = queries.to(torch.float32) @ self.tables.rotation

        group, width = heads // kv_heads, max(triton.next_power_of_2(fmt.head_size), 16)
        rows = 32 if requests.max_query_len * group > 16 and width <= 256 else 16
        tiles = triton.cdiv(requests.max_query_len * group, rows)
        _attend_kernel[(len(requests.lengths) * tiles, kv_heads, splits)](
            queries.contiguous(),
            cache,
            requests.block_table,
            requests.query_starts,
            requests.lengths,
            self.tables.levels,
            self.slopes,
            workspace,
            self.scoring.scale,
            tiles,
            *cache.stride()[:3],
            requests.block_table.stride(0),
            SOFT_CAP=self.scoring.soft_cap,
            WINDOW=self.scoring.window,
            GROUP=group,
            PAGE=page_size,
            D=fmt.head_size,
            KEY_BITS=fmt.key_bits,
            VALUE_BITS=fmt.value_bits,
            NORM_AT=fmt.norm_at,
            VALUES_AT=fmt.values_at,
            STEP_AT=fmt.step_at,
            ROWS=rows,
            TILE=32 if width <= 256 else 16,
            WIDTH=width,
            num_warps=4 if width <= 128 else 8,
            num_stages=1,
        )
        _merge_kernel[(tokens, heads)](
            workspace,
            self.sinks,
            requests.query_starts[-1:],
            out,
            *out.stride()[:2],
            SPLITS=splits,
            D=fmt.head_size,
            DEPTH=triton.next_power_of_2(splits),
            WIDTH=width,
        )
