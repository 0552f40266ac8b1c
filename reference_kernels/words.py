"""Arithmetic on 32-bit words, each of which holds packed codes or a pair of float16 numbers.

Decode spends most of its instructions here. Triton's interpreter has no assembly, so it gets the plain form of each.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
E4M3_UNIT = tl.constexpr(256.0)  # what 1.0 stands for in the result of `key_pairs`, for 8-bit keys


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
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
def in_register(constant: tl.constexpr) -> tl.tensor:
    """The constant, times a 1 that the assembler cannot foresee. It would otherwise load it anew for each use."""
    word = tl.cast(constant, tl.uint32)
    if INTERPRETED:
        return word
    TIMES_ONE: tl.constexpr = "mov.b32 $0, %lanemask_eq; popc.b32 $0, $0; mul.lo.u32 $0, $0, $1;"
    return tl.inline_asm_elementwise(TIMES_ONE, "=&r,r", [word], tl.uint32, is_pure=True, pack=1)


@triton.jit
def halves(pairs: tl.tensor) -> tl.tensor:
    """The two halves of each word, along a new last axis."""
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))


@triton.jit
def floats(pairs: tl.tensor) -> tl.tensor:
    """The two float16 numbers in each word, along a new last axis."""
    return halves(pairs).to(tl.float16, bitcast=True)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c for pairs of float16 numbers, with one rounding."""
    a, b, c = tl.cast(a, tl.uint32), tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)
    if INTERPRETED:
        exact = floats(a).to(tl.float32) * floats(b).to(tl.float32) + floats(c).to(tl.float32)
        low, high = tl.split(exact.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32))
        return low | (high << 16)
    return tl.inline_asm_elementwise(
        "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def spread_3_bit_codes(words: tl.tensor) -> tl.tensor:
    """Give each of the eight codes in the low 24 bits a nibble: they spread to 2 x 12, 4 x 6 and 8 x 3 bits."""
    words = (words & 0x00000FFF) | ((words << 4) & 0x0FFF0000)
    words = (words & 0x003F003F) | ((words << 2) & 0x3F003F00)
    return (words & 0x07070707) | ((words << 1) & 0x70707070)


@triton.jit
def _four_levels(codes: tl.tensor, negative: tl.tensor | None, LAYER: tl.constexpr) -> tl.tensor:
    """Look up the low and the high bytes of four levels in registers, and pair them up as two words."""
    low = pick_bytes(in_register(LAYER.levels[0]), in_register(LAYER.levels[1]), codes)
    high = pick_bytes(in_register(LAYER.levels[2]), in_register(LAYER.levels[3]), codes)
    if negative is not None:
        high += pick_bytes(0, 0x80000000, negative)
    return tl.join(pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362))


@triton.jit
def key_pairs(words: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """[tokens, words, pairs]: the four 8-bit keys in each word, or the levels of its eight codes."""
    if LAYER.key_bits == 8:  # in integer arithmetic, because sm_86 has no such conversion
        pairs = tl.join(pick_bytes(words, 0, 0x1404), pick_bytes(words, 0, 0x3424))
        pairs = (pairs & 0x80008000) | ((pairs >> 1) & 0x3F803F80)
    else:
        if LAYER.key_bits == 4:  # the table has eight entries, so the negative levels mirror the positive ones
            negative = (((words >> 3) & 0x11111111) ^ 0x11111111) * 7
            words = (words ^ negative) & 0x77777777
            first = _four_levels(words, negative, LAYER)
            second = _four_levels(words >> 16, negative >> 16, LAYER)
        else:
            first, second = _four_levels(words, None, LAYER), _four_levels(words >> 16, None, LAYER)
        pairs = tl.reshape(tl.permute(tl.join(first, second), (0, 1, 3, 2)), (words.shape[0], words.shape[1], 4))
    return pairs
