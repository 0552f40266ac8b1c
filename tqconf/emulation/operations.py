"""Watch the torch operations that a piece of code runs, on either device."""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors_in(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def address(tensor: Tensor) -> int:
    """Return an address that is the same for all views of one allocation."""
    return tensor.untyped_storage().data_ptr()


class OperationRunner(TorchDispatchMode):
    """Leaves each of torch's own operations to `run(op, *args, **kwargs)`, inside custom ones too."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":
            on_gpu = any(tensor.is_cuda for tensor in tensors_in(args, kwargs))
            key = torch._C.DispatchKey.CUDA if on_gpu else torch._C.DispatchKey.CPU
            with self:
                return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        return self._run(op, *args, **kwargs)


class OperationObserver(OperationRunner):
    """Calls `observe(op, args, kwargs, result)` after each operation."""

    def __init__(self, observe: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]) -> None:
        def run(op: Any, *args: Any, **kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            observe(op, args, kwargs, result)
            return result

        super().__init__(run)


class MemoryUse(NamedTuple):
    peak: int  # bytes at one time
    kept: int  # bytes that are still held at the end


def memory_use(work: Callable[[], object]) -> MemoryUse:
    """Return the memory of the tensors that `work` makes. What it returns is dropped, and so is not kept.

    Garbage is collected at each operation: Triton's interpreter leaves tensors in cycles, which would count by chance.
    """
    alive: dict[StorageWeakRef, int] = {}
    peak = 0

    def count(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        nonlocal alive, peak
        gc.collect()
        alive = {storage: size for storage, size in alive.items() if not storage.expired()}
        given = set(map(address, tensors_in(args, kwargs)))
        for tensor in tensors_in(result):
            if address(tensor) not in given:
                alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        peak = max(peak, sum(alive.values()))

    gc.freeze()  # so that a collection looks only at new objects
    try:
        with OperationObserver(count):
            work()
        gc.collect()
    finally:
        gc.unfreeze()
    return MemoryUse(peak, kept=sum(size for storage, size in alive.items() if not storage.expired()))
