"""Speed up Triton's interpreter, which spends most of its time describing the same few types again and again."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def _remember_block_types() -> None:
    build = tl.block_type.__init__
    known: dict[Any, Any] = {}

    def init(block: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *(getattr(size, "value", size) for size in getattr(shape, "values", shape)))
        if key not in known:
            build(block, element_ty, shape)
            known[key] = vars(block)
        block.__dict__ = known[key]

    tl.block_type.__init__ = init


def _remember_tensor_shapes() -> None:
    build = tl.tensor.__init__
    known: dict[str, Any] = {}

    def init(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in known:
            build(tensor, handle, type)
            known[type.name] = vars(tensor).copy()
        tensor.__dict__ = known[type.name] | {"handle": handle}

    tl.tensor.__init__ = init


def _remember_numpy_types() -> None:
    convert = interpreter._get_np_dtype
    known: dict[str, Any] = {}

    def numpy_type(dtype: Any) -> Any:
        if dtype.name not in known:
            known[dtype.name] = convert(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_type


def _skip_needless_broadcasts() -> None:
    semantic = interpreter.interpreter_semantic
    broadcast: Callable[[Any, Any], Any] = semantic.broadcast_impl_value

    def broadcast_if_needed(left: Any, right: Any) -> Any:
        same = left.type.is_block() == right.type.is_block() and left.handle.data.shape == right.handle.data.shape
        return (left, right) if same else broadcast(left, right)

    semantic.broadcast_impl_value = broadcast_if_needed


def _skip_copies_to_the_host() -> None:
    """Every tensor is there already."""
    interpreter.GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None


def install_speedups() -> None:
    _skip_copies_to_the_host()
    _remember_block_types()
    _remember_tensor_shapes()
    _remember_numpy_types()
    _skip_needless_broadcasts()
