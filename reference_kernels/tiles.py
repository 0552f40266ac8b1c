"""Packed slots as whole float16 keys and values, for many query rows to share.

Each thread unpacks four words that follow each other. Its elements are not sorted afterwards, but left in the order
in which threads write shared memory fastest, which `key_order` and `value_order` tell.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from reference_kernels.formats import FP16_MAX
from reference_kernels.paging import load_scalars
from reference_kernels.words import (
    E4M3_UNIT,
    floats,
    halves,
    in_register,
    key_pairs,
    multiply_add,
    pick_bytes,
    spread_3_bit_codes,
)

LARGEST = tl.constexpr(FP16_MAX)


class Packed(NamedTuple):
    """The fields of a tile's slots. The numbers of a token that is not live are 0."""

    key_words: tl.tensor
    norm: tl.tensor
    value_words: tl.tensor
    step: tl.tensor
    minimum: tl.tensor


@triton.jit
def _load_block(address: tl.tensor, end: tl.tensor, MAY_LIE_BEYOND: tl.constexpr) -> tl.tensor:
    """Eight aligned bytes, unless they start beyond the end of the field."""
    # The hint only makes neighbouring threads share a slot. Eight-byte alignment keeps Triton from joining loads.
    at = tl.max_contiguous(tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), (8, 8)), (1, 2))
    return tl.load(at, mask=address < end if MAY_LIE_BEYOND else None)


@triton.jit
def _load_words(at: tl.tensor, BITS: tl.constexpr, LAYER: tl.constexpr) -> tl.tensor:
    """[tokens, words], as `unpack.load_words` but in the order: the first word of every thread, then the second.

    Slots are aligned to two bytes and no more. So a thread loads the three aligned blocks around its words, and shifts.
    """
    BYTES: tl.constexpr = 12 if BITS == 3 else 16  # of a thread
    THREADS: tl.constexpr = LAYER.width * BITS // 8 // BYTES
    PADDED: tl.constexpr = LAYER.head_size < LAYER.width
    field = at.to(tl.int64)[:, None]
    start, end = field + tl.arange(0, THREADS)[None, :] * BYTES, field + LAYER.head_size * BITS // 8
    first = _load_block(start & -8, end, PADDED)
    second = _load_block((start & -8) + 8, end, PADDED)
    third = _load_block((start & -8) + 16, end, PADDED or BITS == 3)

    start = start.to(tl.int32)
    skip_word = (start & 4) != 0
    a = tl.where(skip_word, (first >> 32).to(tl.uint32), first.to(tl.uint32))
    b = tl.where(skip_word, second.to(tl.uint32), (first >> 32).to(tl.uint32))
    c = tl.where(skip_word, (second >> 32).to(tl.uint32), second.to(tl.uint32))
    d = tl.where(skip_word, third.to(tl.uint32), (second >> 32).to(tl.uint32))
    e = tl.where(skip_word, (third >> 32).to(tl.uint32), third.to(tl.uint32))
    shift = 0x3210 + (start & 2) * 0x1111
    a, b, c, d = pick_bytes(a, b, shift), pick_bytes(b, c, shift), pick_bytes(c, d, shift), pick_bytes(d, e, shift)
    if BITS == 3:
        b, c, d = pick_bytes(a, b, 0x6543), pick_bytes(b, c, 0x5432), c >> 8
    words = tl.reshape(tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 2, 3, 1)), (at.shape[0], 4 * THREADS))
    return spread_3_bit_codes(words) if BITS == 3 else words


@triton.jit
def load(at: tl.tensor, live: tl.tensor, LAYER: tl.constexpr) -> Packed:
    return Packed(
        _load_words(at, LAYER.key_bits, LAYER),
        load_scalars(at + LAYER.norm_at, live),
        _load_words(at + LAYER.values_at, LAYER.value_bits, LAYER),
        load_scalars(at + LAYER.step_at, live),
        load_scalars(at + LAYER.minimum_at, live),
    )


@triton.jit
def _word_order(column: tl.tensor, CODES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The first element of the word that a column comes from."""
    THREADS: tl.constexpr = WIDTH // CODES // 4
    word = column // CODES
    return (word % THREADS * 4 + word // THREADS) * CODES


@triton.jit
def key_order(column: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Which element of a key a column of `keys` holds."""
    CODES: tl.constexpr = 4 if LAYER.key_bits == 8 else 8
    return _word_order(column, CODES, LAYER.width) + column % CODES


@triton.jit
def keys(packed: Packed, LAYER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[tokens, width] levels, still rotated, and the factor that makes each row a key."""
    WIDTH: tl.constexpr = LAYER.width
    TOKENS: tl.constexpr = packed.key_words.shape[0]
    WORDS: tl.constexpr = packed.key_words.shape[1]
    pairs = key_pairs(packed.key_words, LAYER)
    if LAYER.key_bits == 8:
        factor = tl.full((TOKENS,), E4M3_UNIT, tl.float32)
    else:  # norm correction. Float16 can take the sum of four squares.
        left, right = tl.split(tl.reshape(pairs, (TOKENS, WORDS, 2, 2)))
        a, b = tl.split(left)
        c, d = tl.split(right)
        squares = multiply_add(a, a, multiply_add(b, b, multiply_add(c, c, multiply_add(d, d, 0))))
        if LAYER.head_size < WIDTH:
            squares = tl.where(key_order(tl.arange(0, WORDS) * 8, LAYER) < LAYER.head_size, squares, 0)
        squares = tl.sum(tl.sum(floats(squares).to(tl.float32), axis=2), axis=1, keep_dims=True)
        # This sum has one term. It keeps the product in the threads that unpack, and so computed once for each token.
        factor = tl.sum(tl.rsqrt(squares) * packed.norm[:, None], axis=1)
    return tl.reshape(halves(pairs), (TOKENS, WIDTH)).to(tl.float16, bitcast=True), factor


@triton.jit
def _twice(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def values(packed: Packed, LAYER: tl.constexpr) -> tl.tensor:
    """[tokens, width], each element rounded once."""
    WIDTH: tl.constexpr = LAYER.width
    words, minimum = packed.value_words, packed.minimum
    TOKENS: tl.constexpr = words.shape[0]
    TOP: tl.constexpr = 2**LAYER.value_bits - 1
    room = -minimum + LARGEST
    step = tl.minimum(packed.step, room * ((1 - 2**-11) / TOP))  # a step that was rounded up can overflow
    # In the low bits of float16's 1024, a code counts in ones.
    pairs, offset = tl.join(words, words >> 8), in_register(0x64006400)
    low = multiply_add((pairs & 0x000F000F) | offset, 0x3C003C00, 0xE400E400)  # x - 1024
    high = multiply_add((pairs & 0x00F000F0) | offset, 0x2C002C00, 0xD400D400)  # x / 16 - 64
    codes = tl.reshape(tl.join(low, high), (TOKENS, WIDTH // 2))
    pairs = multiply_add(codes, _twice(step)[:, None], _twice(minimum)[:, None])
    return tl.reshape(halves(pairs), (TOKENS, WIDTH)).to(tl.float16, bitcast=True)


@triton.jit
def value_order(column: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Which element of a value a column of `values` holds."""
    return _word_order(column, 8, LAYER.width) + column % 8 // 2 + column % 2 * 4


@triton.jit
def sort_values(x: tl.tensor) -> tl.tensor:
    """The result of `values`, with its columns in their true order."""
    by_word = tl.reshape(x, (x.shape[0], 4, x.shape[1] // 32, 4, 2))  # token, word of a thread, thread, pair, half
    return tl.reshape(tl.permute(by_word, (0, 2, 1, 4, 3)), x.shape)
