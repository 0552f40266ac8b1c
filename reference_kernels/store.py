"""Quantize keys and values into their cache slots. The plain version is `oracle.encode`."""

import triton
import triton.language as tl
from torch import Tensor

from reference_kernels import formats
from reference_kernels.formats import SlotFormat
from reference_kernels.rotate import for_kernel, hadamard
from reference_kernels.tables import tables

FP16_MAX = tl.constexpr(formats.FP16_MAX)
E4M3_MAX = tl.constexpr(448.0)
TILE_ELEMENTS = 2048


@triton.jit
def _write_codes(at: tl.tensor, codes: tl.tensor, live: tl.tensor, BITS: tl.constexpr, D: tl.constexpr) -> None:
    """Pack each row of codes. Eight codes fill BITS bytes."""
    GROUPS: tl.constexpr = codes.shape[1] // 8
    group = tl.arange(0, GROUPS)[None, :]
    shifts = tl.arange(0, 8) * BITS
    words = tl.sum(tl.reshape(codes, (codes.shape[0], GROUPS, 8)) << shifts[None, None, :], axis=2)
    for byte in tl.static_range(BITS):
        data = (words >> (8 * byte)).to(tl.uint8)
        tl.store(at[:, None] + group * BITS + byte, data, mask=live[:, None] & (group < D // 8))


@triton.jit
def _write_half(at: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """Byte by byte, because a field can lie at an odd address."""
    bits = x.to(tl.float16).to(tl.uint16, bitcast=True)
    tl.store(at, bits.to(tl.uint8), mask=live)
    tl.store(at + 1, (bits >> 8).to(tl.uint8), mask=live)


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """In integer arithmetic, because sm_86 has no such conversion: e4m3 is the top of float16(x / 256)."""
    half = (tl.minimum(tl.maximum(x, -E4M3_MAX), E4M3_MAX) / 256).to(tl.float16)
    bits = half.to(tl.uint16, bitcast=True).to(tl.int32)
    nearest_even = ((bits & 0x7FFF) + 63 + ((bits >> 7) & 1)) >> 7
    return (nearest_even | ((bits >> 8) & 0x80)).to(tl.uint8)


@triton.jit(do_not_specialize=["vectors"])
def _store_kernel(
    keys: tl.tensor,  # [tokens, HEADS, D]
    values: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    thresholds: tl.tensor,
    vectors: int,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    page_stride: int,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    D: tl.constexpr,
    ROTATE: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    NORM_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    STEP_AT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // HEADS, row % HEADS
    slot = tl.load(slots + token, mask=row < vectors, other=-1).to(tl.int64)
    live = slot >= 0
    at = cache + (slot // PAGE) * page_stride + (slot % PAGE) * token_stride + head * head_stride
    column = tl.arange(0, WIDTH)[None, :]
    inside = live[:, None] & (column < D)

    keys += token * key_strides[0] + head * key_strides[1]
    key = tl.load(keys[:, None] + column, mask=inside, other=0).to(tl.float32)
    if KEY_BITS == 8:
        tl.store(at[:, None] + column, _to_e4m3(key), mask=inside)
    else:
        norm = tl.sqrt(tl.sum(key * key, axis=1))
        direction = (hadamard(key) if ROTATE else key) * (1 / tl.maximum(norm, 1e-30))[:, None]
        key_codes = tl.zeros((ROWS, WIDTH), tl.int32)
        for i in tl.static_range(2**KEY_BITS - 1):
            key_codes += (direction >= tl.load(thresholds + i)).to(tl.int32)
        _write_codes(at, key_codes, live, KEY_BITS, D)
        _write_half(at + NORM_AT, tl.minimum(norm, FP16_MAX), live)

    values += token * value_strides[0] + head * value_strides[1]
    value = tl.load(values[:, None] + column, mask=inside, other=0).to(tl.float32)
    value = tl.minimum(tl.maximum(value, -FP16_MAX), FP16_MAX)
    minimum = tl.min(tl.where(column < D, value, FP16_MAX), axis=1)
    maximum = tl.max(tl.where(column < D, value, -FP16_MAX), axis=1)
    step = (maximum - minimum) / (2**VALUE_BITS - 1)
    above = tl.where(column < D, value - minimum[:, None], 0)
    value_codes = (above * (1 / tl.maximum(step, 1e-30))[:, None] + 0.5).to(tl.int32)
    _write_codes(at + VALUES_AT, value_codes, live, VALUE_BITS, D)
    _write_half(at + STEP_AT, step, live)
    _write_half(at + STEP_AT + 2, minimum, live)


def store(keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor, fmt: SlotFormat) -> None:
    """Write keys and values [tokens, heads, head_size] to a cache [pages, page_size, heads, fmt.size].

    Token i goes to slot `slots[i]`, counted through the pages. A negative slot is padding.
    """
    keys, rotate = for_kernel(keys, fmt)
    _, page_size, heads, _ = cache.shape
    vectors = len(slots) * heads
    width = triton.next_power_of_2(fmt.head_size)
    rows = max(TILE_ELEMENTS // width, 1)
    _store_kernel[(triton.cdiv(vectors, rows),)](
        keys,
        values,
        cache,
        slots.contiguous(),
        tables(fmt, cache.device).thresholds,
        vectors,
        keys.stride()[:2],
        values.stride()[:2],
        *cache.stride()[:3],
        HEADS=heads,
        PAGE=page_size,
        D=fmt.head_size,
        ROTATE=rotate,
        KEY_BITS=fmt.key_bits,
        VALUE_BITS=fmt.value_bits,
        NORM_AT=fmt.norm_at,
        VALUES_AT=fmt.values_at,
        STEP_AT=fmt.step_at,
        ROWS=rows,
        WIDTH=width,
    )
