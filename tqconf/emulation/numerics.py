"""bfloat16 and 8-bit floats for Triton's interpreter, as a GPU computes them.

The interpreter keeps these types as raw bits. Its casts truncate or lose the rounding carry, and its
bfloat16 arithmetic works on the bits as if they were integers.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

from tqconf.outcomes.errors import HarnessError

_TORCH_TYPES = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_NARROW = {*_TORCH_TYPES, "fp8e4b15"}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh", "rint", "floor")},
    "fast_expf": np.exp,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NARROW and value.data.dtype != bool


def _widen(handle: TensorHandle) -> TensorHandle:
    name = handle.dtype.scalar.name
    bits = np.array(handle.data)
    if name == "fp8e4b15":  # float16 without its top exponent bit and its low mantissa
        bits = bits.astype(np.uint16)
        data = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16).astype(np.float32)
    else:
        data = torch.from_numpy(bits).view(_TORCH_TYPES[name]).float().numpy()
    return TensorHandle(data, tl.float32)


def _convert(data: np.ndarray, dtype: Any) -> TensorHandle:
    """Round to nearest. The 8-bit types saturate."""
    storage = interpreter._get_np_dtype(dtype)
    if dtype.name == "fp8e4b15":  # ties away from zero, and nothing above 1.75
        size = np.minimum(np.abs(data.astype(np.float32)), 1.75)
        half = size.astype(np.float16)
        toward_zero = half.view(np.uint16) - (half > size)
        return TensorHandle(((toward_zero + 64) >> 7 | np.signbit(data) << 7).astype(storage), dtype)
    if dtype.name in _TORCH_TYPES:
        x = torch.from_numpy(np.array(data, np.float32))
        narrow = _TORCH_TYPES[dtype.name]
        if narrow.itemsize == 1:
            x = x.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max)
        return TensorHandle(x.to(narrow).view(getattr(torch, storage.name)).numpy(), dtype)
    return TensorHandle(data.astype(storage), dtype)


def _correct_cast(cast: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    @wraps(cast)
    def corrected(builder: Any, source: TensorHandle, dtype: Any, *rounding: Any) -> TensorHandle:
        truncating = "RTZ" in str(rounding).upper()
        if truncating or not (_is_narrow(source) or dtype.scalar.name in _NARROW):
            return cast(builder, source, dtype, *rounding)
        return _convert((_widen(source) if _is_narrow(source) else source).data, dtype.scalar)

    return corrected


def _in_float32(operation: Callable[..., TensorHandle], *, round_back: bool = True) -> Callable[..., TensorHandle]:
    @wraps(operation)
    def corrected(builder: Any, *args: Any) -> TensorHandle:
        if not _is_narrow(args[0]):
            return operation(builder, *args)
        result = operation(builder, *(_widen(arg) if _is_narrow(arg) else arg for arg in args))
        return _convert(result.data, args[0].dtype.scalar) if round_back and result.data.dtype != bool else result

    return corrected


def _sum_in_float32(plain_sum: Callable[..., Any]) -> Callable[..., Any]:
    def corrected(reducer: Any, x: Any) -> Any:
        if not _is_narrow(x.handle):
            return plain_sum(reducer, x)
        total = np.sum(_widen(x.handle).data, axis=reducer.axis, keepdims=reducer.keep_dims)
        return reducer.to_tensor(_convert(np.asarray(total), x.dtype).data, x.dtype)

    return corrected


def _libdevice_function(name: str) -> Callable[..., Any]:
    """Return a working libdevice function. The interpreter's stub returns None, which looks like a kernel's fault."""

    def function(x: Any, *rest: Any) -> Any:
        if name not in _LIBDEVICE:
            raise HarnessError(f"libdevice.{name} cannot be emulated: run this build on a GPU")
        return tl.tensor(TensorHandle(_LIBDEVICE[name](x.handle.data), x.dtype.scalar), x.type)

    return function


def correct_numerics() -> None:
    for name in ("cast_impl", "create_fp_to_fp"):
        setattr(InterpreterBuilder, name, _correct_cast(getattr(InterpreterBuilder, name)))
    for name in ("binary_op", "ternary_op", "unary_op", "create_fma", "create_rsqrt"):
        setattr(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))
    InterpreterBuilder.create_dot = _in_float32(InterpreterBuilder.create_dot, round_back=False)
    InterpreterBuilder.get_bf16 = lambda builder, value: _convert(np.array([value]), tl.bfloat16)
    ReduceOps.sum = _sum_in_float32(ReduceOps.sum)
    for name, stub in vars(libdevice).copy().items():
        if callable(stub) and not name.startswith("_"):
            setattr(libdevice, name, _libdevice_function(name))
