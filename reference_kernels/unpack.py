"""Packed codes as float16 operands for the tensor cores. Decode spends most of its instructions here.

So everything works on whole 32-bit words, and no number leaves the thread that unpacked it: instead of sorting the
columns, `keys` and `values` leave them in the order that suits the tensor cores' register layout.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
E4M3_UNIT = tl.constexpr(256.0)  # what 1.0 stands for in the result of `keys`, for 8-bit keys
CODE_UNIT = tl.constexpr(512.0)  # and in the result of `values`


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Nibble i of the selector says which of the eight bytes in `low` and `high` becomes byte i of the result."""
    low, high, selector = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32), tl.cast(selector, tl.uint32)
    if INTERPRETED:
        table = tl.expand_dims((high.to(tl.uint64) << 32) | low, -1)
        byte = tl.arange(0, 4)
        chosen = (tl.expand_dims(selector, -1) >> (4 * byte)) & 7
        return tl.sum(((table >> (8 * chosen)) & 0xFF) << (8 * byte), axis=-1).to(tl.uint32)
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    """The two float16 numbers in each word, along a new last axis."""
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@triton.jit
def prefetch(at: tl.tensor, LAST: tl.constexpr) -> None:
    """Start to bring slots into the L2 cache. Triton itself overlaps loads with work only if they are 4 bytes wide."""
    if not INTERPRETED:
        places = at[:, None] + tl.arange(0, 4)[None, :] * LAST // 3
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [places], tl.int32, is_pure=False, pack=1)


@triton.jit
def scalars(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=live, other=0).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _read_words(at: tl.tensor, BITS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[tokens, words], each with eight codes in its nibbles, or four 8-bit keys. Words beyond D repeat the last one.

    Slots are aligned to two bytes and no more, so that is the widest load.
    """
    CODES: tl.constexpr = 4 if BITS == 8 else 8
    half = tl.arange(0, 2 * WIDTH // CODES)
    word = half // 2 if D == WIDTH else tl.minimum(half // 2, D // CODES - 1)
    if BITS == 3 or D < WIDTH:
        half = word * (CODES * BITS) // 16 + half % 2
    low, high = tl.split(tl.reshape(tl.load(at[:, None] + half[None, :]), (at.shape[0], WIDTH // CODES, 2)))
    words = low.to(tl.uint32) | (high.to(tl.uint32) << 16)
    if BITS == 3:  # every other word starts at an odd byte; then 24 bits spread to 2 x 12, 4 x 6 and 8 x 3
        words >>= (tl.arange(0, WIDTH // CODES) % 2 * 8).to(tl.uint32)[None, :]
        words = (words & 0x00000FFF) | ((words << 4) & 0x0FFF0000)
        words = (words & 0x003F003F) | ((words << 2) & 0x3F003F00)
        words = (words & 0x07070707) | ((words << 1) & 0x70707070)
    return words


@triton.jit
def _four_levels(codes: tl.tensor, negative: tl.tensor | None, TABLE: tl.constexpr) -> tl.tensor:
    """Look up the low and the high bytes of four levels in registers, and pair them up as two words."""
    low, high = _pick_bytes(TABLE[0], TABLE[1], codes), _pick_bytes(TABLE[2], TABLE[3], codes)
    if negative is not None:
        high |= _pick_bytes(0x8000, 0, negative)
    return tl.join(_pick_bytes(low, high, 0x5140), _pick_bytes(low, high, 0x7362))


@triton.jit
def keys(at: tl.tensor, TABLE: tl.constexpr, BITS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[tokens, WIDTH] in `key_columns` order: 8-bit keys, or the levels in TABLE (see `tables.level_bytes`)."""
    words = _read_words(at, BITS, D, WIDTH)
    if BITS == 8:  # in integer arithmetic, because sm_86 has no such conversion
        pairs = tl.join(_pick_bytes(words, 0, 0x1404), _pick_bytes(words, 0, 0x3424))
        pairs = tl.permute((pairs & 0x80008000) | ((pairs >> 1) & 0x3F803F80), (0, 2, 1))
    else:
        if BITS == 4:  # the table has eight entries, so the negative levels mirror the positive ones
            negative = ((words >> 3) & 0x11111111) ^ 0x11111111
            words = (words ^ (negative * 7)) & 0x77777777
            first, second = _four_levels(words, negative, TABLE), _four_levels(words >> 16, negative >> 16, TABLE)
        else:
            first, second = _four_levels(words, None, TABLE), _four_levels(words >> 16, None, TABLE)
        pairs = tl.permute(tl.join(first, second), (0, 3, 2, 1))
    return tl.reshape(_halves(pairs), (at.shape[0], WIDTH))


@triton.jit
def key_columns(BITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Which element of a key each column of `keys` holds: the first pair of every word, then the second, and so on."""
    CODES: tl.constexpr = 4 if BITS == 8 else 8
    pair, half = tl.arange(0, WIDTH) // 2, tl.arange(0, WIDTH) % 2
    return pair % (WIDTH // CODES) * CODES + pair // (WIDTH // CODES) * 2 + half


@triton.jit
def _two_codes(pairs: tl.tensor, MIDDLE: tl.constexpr) -> tl.tensor:
    """A masked nibble is already a float16: a subnormal one, which counts in steps of 2^-24."""
    low = _halves(pairs & 0x000F000F) * (2**24 / CODE_UNIT) - MIDDLE / CODE_UNIT
    high = _halves(pairs & 0x00F000F0) * (2**20 / CODE_UNIT) - MIDDLE / CODE_UNIT
    return tl.join(low, high)


@triton.jit
def values(at: tl.tensor, BITS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[WIDTH, tokens]: each code's distance from the middle of its range. `sort_values` puts the rows in order.

    Codes that were all positive would pile up the tensor cores' rounding, which is toward zero.
    """
    TOKENS: tl.constexpr = at.shape[0]
    MIDDLE: tl.constexpr = (2**BITS - 1) / 2
    words = tl.reshape(_read_words(at, BITS, D, WIDTH), (TOKENS // 2, 2, WIDTH // 8))
    even, odd = tl.split(tl.permute(words, (0, 2, 1)))  # a register holds the same element of two tokens
    first, second = _pick_bytes(even, odd, 0x5410), _pick_bytes(even, odd, 0x7632)
    pairs = tl.join(tl.join(first, first >> 8), tl.join(second, second >> 8))
    codes = tl.reshape(_two_codes(pairs, MIDDLE), (TOKENS // 2, WIDTH // 64, 8, 2, 2, 2, 2))
    # The axes are: token pair, word // 8, word % 8, byte in half, half in word, token in pair, nibble in byte.
    return tl.reshape(tl.permute(codes, (4, 3, 1, 6, 2, 0, 5)), (WIDTH, TOKENS))


@triton.jit
def sort_values(x: tl.tensor) -> tl.tensor:
    """The transpose of a product of `values`, with its columns in their true order."""
    WIDTH: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = x.shape[1]
    return tl.reshape(tl.permute(tl.reshape(x, (4, WIDTH // 64, 2, 8, ROWS)), (4, 1, 3, 0, 2)), (ROWS, WIDTH))
