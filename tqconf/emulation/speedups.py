"""Speed up Triton's interpreter, which works out the same types again for each operation, and moves memory slowly."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tqconf.emulation.recorded_calls import record_calls

_FIRST_ADDRESS = 4096  # NumPy takes an array at address 0 for no array


@cache
def _memory(dtype: np.dtype) -> np.ndarray:
    """Return all of this process's memory as one array, which has an element at each byte."""
    layout = {"version": 3, "typestr": dtype.str, "shape": (2**56,), "strides": (1,), "data": (_FIRST_ADDRESS, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _indices(addresses: np.ndarray) -> np.ndarray:
    return addresses.view(np.int64) - _FIRST_ADDRESS


def _load(addresses: np.ndarray, mask: np.ndarray, other: np.ndarray, dtype: Any) -> np.ndarray:
    memory = _memory(np.dtype(dtype))
    if mask.all():
        return np.asarray(memory[_indices(addresses)])
    mask = mask.astype(bool, copy=False).reshape(addresses.shape)
    values: np.ndarray = other.copy().view(dtype).reshape(addresses.shape)
    values[mask] = memory[_indices(addresses[mask])]
    return values


def _store(addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
    mask = mask.astype(bool, copy=False).reshape(addresses.shape)
    _memory(values.dtype)[_indices(addresses[mask])] = values.reshape(addresses.shape)[mask]


def _remember_tensor_shapes() -> None:
    build = tl.tensor.__init__
    known: dict[str, Any] = {}

    def init(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in known:
            build(tensor, handle, type)
            known[type.name] = vars(tensor).copy()
        tensor.__dict__ = known[type.name] | {"handle": handle}

    tl.tensor.__init__ = init


def _by_type_name(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[str, Any] = {}

    def remembered(dtype: Any) -> Any:
        if dtype.name not in known:
            known[dtype.name] = function(dtype)
        return known[dtype.name]

    return remembered


def _skip_copies_to_the_host() -> None:
    """Every tensor is there already."""
    interpreter.GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None


def install_speedups() -> None:
    _skip_copies_to_the_host()
    _remember_tensor_shapes()
    record_calls()
    interpreter._interpreter.load, interpreter._interpreter.store = _load, _store
    interpreter._get_np_dtype = _by_type_name(interpreter._get_np_dtype)
    TensorHandle.__post_init__ = lambda handle: None  # it only checks the interpreter's own types
    tl.str_to_ty = cache(tl.str_to_ty)
