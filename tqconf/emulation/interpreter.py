"""Triton's interpreter, made fit to judge by: right, bounds-checked, recordable and several times faster."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from tqconf.emulation import graph
from tqconf.emulation.numerics import correct_numerics
from tqconf.emulation.operations import tensors_in
from tqconf.emulation.speedups import install_speedups
from tqconf.outcomes.errors import HarnessError, Violation

_execute = GridExecutor.__call__
_patch_language = interpreter._patch_lang
_patched_for: set[int] = set()  # the modules whose kernels have run
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


class _Launch:
    """The launch in progress. The interpreter runs one at a time."""

    current: "_Launch"

    def __init__(self, name: str, tensors: list[torch.Tensor]) -> None:
        self.name = name
        storages = (tensor.untyped_storage() for tensor in tensors)
        spans = sorted({(0, 0), *((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages)})
        self.starts, self.ends = np.array(spans, dtype=np.uint64).T.copy()

    def check(self, verb: str, pointers: Any, mask: Any) -> None:
        """Fail an access outside the kernel's tensors. It would corrupt this process, where a GPU might let it pass."""
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if (used >= self.ends[self.starts.searchsorted(used, "right") - 1]).any():
            message = f"kernel {self.name} {verb} memory outside the tensors that it was given"
            raise Violation("out-of-bounds", message, signature=f"{self.name} {verb}")


def _as_annotated(value: Any, annotation: Any) -> Any:
    """Widen an argument that is declared `tl.int64`, as the compiler does. The interpreter would let it overflow."""
    if type(value) is int and str(annotation).rpartition(".")[2] in ("int64", "i64"):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)
    return value


def _run(executor: Any, *args: Any, **kwargs: Any) -> None:
    _Launch.current = _Launch(executor.fn.__name__, tensors_in(args, kwargs))
    declared = executor.fn.__annotations__
    args = tuple(_as_annotated(x, declared.get(name)) for name, x in zip(executor.arg_names, args, strict=False))
    kwargs = {name: _as_annotated(x, declared.get(name)) for name, x in kwargs.items()}
    with np.errstate(all="ignore"):  # masked lanes overflow and divide by zero, as they do on a GPU
        _execute(executor, *args, **kwargs)


def _checked_load(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
    _Launch.current.check("reads", pointers, mask)
    return _load(builder, pointers, mask, *rest)


def _checked_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    _Launch.current.check("writes", pointers, mask)
    return _store(builder, pointers, value, mask, *rest)


def _patch_language_once(function: Any) -> Any:
    """Patch `triton.language` for good. The interpreter would do and undo it at each launch and each helper's call."""
    if id(function.__globals__) not in _patched_for:
        _patched_for.add(id(function.__globals__))
        _patch_language(function)
        tl.tensor.__index__ = lambda x: int(x.handle.data.item())  # Triton 3.6's version fails from NumPy 2.4 on
    return SimpleNamespace(restore=lambda: None)


@triton.jit
def _probe(x: tl.tensor, narrow: tl.tensor, product: tl.tensor, N: tl.constexpr) -> None:
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    wide = tl.load(x + at)
    brain = wide.to(tl.bfloat16)
    tl.store(narrow + at, wide.to(tl.float8e4nv).to(tl.float32))
    tl.store(product + at, tl.dot(brain * brain - brain, brain))


@triton.jit
def _probe_programs(x: tl.tensor, sums: tl.tensor, N: tl.constexpr) -> None:
    """Each program must compute with its own data, also after a call into Triton's library."""
    total = tl.sum(tl.load(x + tl.program_id(0) * N + tl.arange(0, N)))
    tl.store(sums + tl.program_id(0), total + total)


def _self_check() -> None:
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    sums = torch.zeros(2)
    _probe_programs[(2,)](x, sums, len(x))
    if not torch.allclose(sums, 2 * x[:2].sum(dim=1), atol=1e-3):
        raise HarnessError(f"the interpreter of Triton {triton.__version__} mixes up the data of two programs")
    narrow, product = torch.empty_like(x), torch.empty_like(x)
    brain = x.bfloat16()
    _probe[(1,)](x, narrow, product, len(x))
    if not torch.equal(narrow, x.to(torch.float8_e4m3fn).float()):
        raise HarnessError(f"the interpreter of Triton {triton.__version__} casts to 8-bit floats wrongly")
    if not torch.allclose(product, (brain * brain - brain).float() @ brain.float(), atol=1e-3):
        raise HarnessError(f"the interpreter of Triton {triton.__version__} computes bfloat16 wrongly")


def install() -> None:
    correct_numerics()
    install_speedups()
    GridExecutor.__call__ = lambda executor, *args, **kwargs: graph.launch(_run, executor, *args, **kwargs)
    InterpreterBuilder.create_masked_load = _checked_load
    InterpreterBuilder.create_masked_store = _checked_store
    interpreter._patch_lang = _patch_language_once
    # Overflow checks only fire in debug builds, but are computed for every integer operation.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    _self_check()
