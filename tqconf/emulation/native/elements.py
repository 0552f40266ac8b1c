"""The C for one element: its type, and the operations on it. A 16-bit float is held in a `float`."""

import re

from tqconf.emulation.native.ir import IrType, Operation
from tqconf.outcomes.errors import HarnessError

PRELUDE = """
#include <math.h>
#include <stdint.h>
#include <string.h>
typedef uint8_t i1; typedef int8_t i8; typedef int16_t i16; typedef int32_t i32; typedef int64_t i64;
typedef float f16, bf16, f32; typedef double f64;
#define PUN(to, from, x) (((union { from a; to b; }){.a = (x)}).b)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
static inline f32 f32_of(i32 bits) { return PUN(f32, i32, bits); }
static inline f64 f64_of(i64 bits) { return PUN(f64, i64, bits); }
static inline bf16 bf16_of(uint16_t bits) { return f32_of((uint32_t)bits << 16); }
static inline f16 f16_of(uint16_t bits) {
    f32 size = f32_of((bits & 0x7fff) << 13) * 0x1p112f;
    return copysignf(size < 65536 ? size : bits & 0x3ff ? NAN : INFINITY, (i16)bits);
}
static inline i32 bits_of_f32(f32 x) { return PUN(i32, f32, x); }
static inline i64 bits_of_f64(f64 x) { return PUN(i64, f64, x); }
static inline i16 bits_of_bf16(f32 x) {
    uint32_t bits = bits_of_f32(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static inline i16 bits_of_f16(f32 x) {
    f32 size = fabsf(x);
    uint32_t bits = bits_of_f32(size), normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
    uint32_t own = x != x ? 0x7e00 : size < 0x1p-14f ? (uint32_t)rintf(size * 0x1p24f) : MIN(normal, 0x7c00);
    return own | (signbit(x) ? 0x8000 : 0);
}
static i32 program_x, program_y, program_z, programs_x, programs_y, programs_z;
"""

_FLOATS = ("f16", "bf16", "f32", "f64")
_IN_MATH_H = re.compile("exp(2|m1)?|log(2|1p)?|sqrt|sin|cos|tanh|erf|floor|ceil|rint|round|trunc|fabs|pow|fma")
# {0}, {1} and {2} are the operands, and {u} is the unsigned form of the first one's type.
_FORMULAS = {
    **dict.fromkeys(["addi", "addf"], "{0} + {1}"),
    **dict.fromkeys(["subi", "subf"], "{0} - {1}"),
    **dict.fromkeys(["muli", "mulf"], "{0} * {1}"),
    **dict.fromkeys(["divf", "precise_divf"], "{0} / {1}"),
    **dict.fromkeys(["extsi", "trunci", "extf", "truncf", "sitofp", "fptosi", "int_to_ptr", "ptr_to_int"], "{0}"),
    **dict.fromkeys(["splat", "unsplat", "expand_dims", "reshape"], "{0}"),
    **dict.fromkeys(["extui", "uitofp"], "({u}){0}"),
    "fptoui": "(uint64_t){0}",
    # A masked lane may divide by zero, which is no error on a GPU.
    "divsi": "{1} == -1 ? -{0} : {1} ? {0} / {1} : 0",
    "remsi": "{1} && {1} != -1 ? {0} % {1} : 0",
    "divui": "{1} ? ({u}){0} / ({u}){1} : 0",
    "remui": "{1} ? ({u}){0} % ({u}){1} : 0",
    "andi": "{0} & {1}",
    "ori": "{0} | {1}",
    "xori": "{0} ^ {1}",
    "shli": "({u}){0} << {1}",
    "shrsi": "{0} >> {1}",
    "shrui": "({u}){0} >> {1}",
    "mulhiui": "sizeof {0} < 8 ? (uint64_t)({u}){0} * ({u}){1} >> 32 : (unsigned __int128)({u}){0} * ({u}){1} >> 64",
    "minsi": "MIN({0}, {1})",
    "maxsi": "MAX({0}, {1})",
    "minui": "MIN(({u}){0}, ({u}){1})",
    "maxui": "MAX(({u}){0}, ({u}){1})",
    "minnumf": "{0} != {0} ? {1} : MIN({1}, {0})",
    "maxnumf": "{0} != {0} ? {1} : MAX({1}, {0})",
    "minimumf": "{0} != {0} ? {0} : MIN({0}, {1})",
    "maximumf": "{0} != {0} ? {0} : MAX({0}, {1})",
    "clampf": "fmin(fmax({0}, {1}), {2})",
    "negf": "-{0}",
    "remf": "fmod({0}, {1})",
    "absi": "{0} < 0 ? -{0} : {0}",
    "absf": "fabs({0})",
    "rsqrt": "1 / sqrt({0})",
    "precise_sqrt": "sqrt({0})",
    "select": "{0} ? {1} : {2}",
    "isnan": "{0} != {0}",
    "isinf": "isinf({0}) != 0",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def cannot_emulate(what: str) -> HarnessError:
    return HarnessError(f"a Triton kernel of the server has {what}, which cannot be emulated: run this build on a GPU")


def c_type(element: str) -> str:
    if element.startswith("!"):
        return "i64"  # an address
    if element not in (*_FLOATS, "i1", "i8", "i16", "i32", "i64"):
        raise cannot_emulate(f"the type {element}")
    return element


def stored_type(element: str) -> str:
    """Return the integer type that has an element's bits."""
    return "i" + element.lstrip("bf") if element in _FLOATS else c_type(element)


def to_bits(element: str, value: str) -> str:
    return f"bits_of_{element}({value})" if element in _FLOATS else value


def from_bits(element: str, bits: str) -> str:
    return f"{element}_of({bits})" if element in _FLOATS else bits


def rounded(element: str, value: str) -> str:
    """Round a result to a type that C holds in a wider one."""
    if element in ("f16", "bf16"):
        return from_bits(element, to_bits(element, value))
    return f"({value}) & 1" if element == "i1" else value


def constant(operation: Operation, element: str) -> str:
    text = operation.keyword.removeprefix("dense<").removesuffix(">")
    if text in ("true", "false"):
        return str(int(text == "true"))
    if text.startswith("0x"):
        return from_bits(element, text)
    return text if element in _FLOATS else f"{int(text) % 2**64}ull"


def _comparison(predicate: str, *, of_floats: bool) -> str:
    if predicate in ("ord", "uno"):
        return "!" * (predicate == "ord") + "isunordered({0}, {1})"
    sign = _COMPARISONS[predicate[-2:]]
    if not of_floats:
        return f"({{u}}){{0}} {sign} ({{u}}){{1}}" if predicate[0] == "u" else f"{{0}} {sign} {{1}}"
    unordered = "({0} != {0} | {1} != {1})"
    return f"({{0}} {sign} {{1}}) " + (f"| {unordered}" if predicate[0] == "u" else f"& !{unordered}")


def formula(operation: Operation, operands: list[str], given: IrType, result: IrType) -> str:
    """Return the expression for an operation that works element by element. `given` is its first operand's type."""
    name = operation.name.partition(".")[2]
    if library := re.search(r'symbol = "__nv_(?:fast_)?(\w+?)f?"', operation.text):
        name = library[1]
    if name in ("cmpi", "cmpf"):
        text = _comparison(operation.keyword, of_floats=name == "cmpf")
    elif name == "bitcast":
        text = from_bits(result.element, to_bits(given.element, "{0}"))
    elif name == "addptr":
        text = f"{{0}} + {{1}} * (i64)sizeof({stored_type(given.pointee)})"
    elif given.element == "i1" and name in ("extsi", "sitofp"):
        text = "-{0}"
    elif _IN_MATH_H.fullmatch(name):
        return rounded(result.element, f"{name}{'f' * (result.element != 'f64')}({', '.join(operands)})")
    elif (text := _FORMULAS.get(name, "")) == "":
        raise cannot_emulate(operation.name if not library else f"libdevice.{name}")
    unsigned = f"uint{max(int(stored_type(given.element)[1:]), 8)}_t"
    return rounded(result.element, text.format(*operands, u=unsigned))
