"""Packed codes as the left operands of tensor cores, for a step with few query rows.

No number leaves the thread that unpacked it. So instead of sorting their elements, `keys` and `values` leave them in
the order that suits the tensor cores' registers, which `key_order` and `value_order` tell.
"""

import triton
import triton.language as tl

from reference_kernels.words import floats, key_pairs, pick_bytes, spread_3_bit_codes

CODE_UNIT = tl.constexpr(512.0)  # what 1.0 stands for in the result of `values`


@triton.jit
def load_words(at: tl.tensor, BITS: tl.constexpr, LAYER: tl.constexpr) -> tl.tensor:
    """[tokens, words], each with eight codes in its nibbles, or four 8-bit keys. Words beyond the head repeat the last.

    Slots are aligned to two bytes and no more, so that is the width of a load.
    """
    CODES: tl.constexpr = 4 if BITS == 8 else 8
    WORDS: tl.constexpr = LAYER.width // CODES
    half = tl.arange(0, 2 * WORDS)
    word = half // 2 if LAYER.head_size == LAYER.width else tl.minimum(half // 2, LAYER.head_size // CODES - 1)
    if BITS == 3 or LAYER.head_size < LAYER.width:
        half = word * (CODES * BITS) // 16 + half % 2
    low, high = tl.split(tl.reshape(tl.load(at[:, None] + half[None, :]), (at.shape[0], WORDS, 2)))
    words = low.to(tl.uint32) | (high.to(tl.uint32) << 16)
    if BITS == 3:  # every other word starts at an odd byte
        words = spread_3_bit_codes(words >> (tl.arange(0, WORDS) % 2 * 8).to(tl.uint32)[None, :])
    return words


@triton.jit
def keys(words: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """[tokens, width]: the first pair of every word, then the second, and so on. Levels are not yet scaled."""
    WIDTH: tl.constexpr = LAYER.width
    return tl.reshape(floats(tl.permute(key_pairs(words, LAYER), (0, 2, 1))), (words.shape[0], WIDTH))


@triton.jit
def key_order(column: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Which element of a key a column of `keys` holds."""
    CODES: tl.constexpr = 4 if LAYER.key_bits == 8 else 8
    WORDS: tl.constexpr = LAYER.width // CODES
    return column // 2 % WORDS * CODES + column // 2 // WORDS * 2 + column % 2


@triton.jit
def _two_codes(pairs: tl.tensor, MIDDLE: tl.constexpr) -> tl.tensor:
    """A masked nibble is already a float16: a subnormal one, which counts in steps of 2^-24."""
    low = floats(pairs & 0x000F000F) * (2**24 / CODE_UNIT) - MIDDLE / CODE_UNIT
    high = floats(pairs & 0x00F000F0) * (2**20 / CODE_UNIT) - MIDDLE / CODE_UNIT
    return tl.join(low, high)


@triton.jit
def values(words: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """[width, tokens]: each code's distance from the middle of its range.

    Codes that were all positive would pile up the tensor cores' rounding, which is toward zero.
    """
    WIDTH: tl.constexpr = LAYER.width
    TOKENS: tl.constexpr = words.shape[0]
    MIDDLE: tl.constexpr = (2**LAYER.value_bits - 1) / 2
    words = tl.reshape(words, (TOKENS // 2, 2, WIDTH // 8))
    even, odd = tl.split(tl.permute(words, (0, 2, 1)))  # a register holds the same element of two tokens
    first, second = pick_bytes(even, odd, 0x5410), pick_bytes(even, odd, 0x7632)
    pairs = tl.join(tl.join(first, first >> 8), tl.join(second, second >> 8))
    codes = tl.reshape(_two_codes(pairs, MIDDLE), (TOKENS // 2, WIDTH // 64, 8, 2, 2, 2, 2))
    # The axes are: token pair, word // 8, word % 8, byte in half, half in word, token in pair, nibble in byte.
    return tl.reshape(tl.permute(codes, (4, 3, 1, 6, 2, 0, 5)), (WIDTH, TOKENS))


@triton.jit
def value_order(row: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Which element of a value a row of `values` holds."""
    byte, rest = row // (LAYER.width // 4), row % (LAYER.width // 4)
    return (rest // 16 * 8 + rest % 8) * 8 + byte * 2 + rest // 8 % 2
