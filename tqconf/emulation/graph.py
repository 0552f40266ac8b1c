"""A CUDA graph on the CPU: record device work with its host arguments frozen, then replay it on the same buffers."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tqconf.emulation.operations import OperationObserver, address, tensors_in
from tqconf.outcomes.errors import Violation, describe_place

aten = torch.ops.aten
_READS_WITHOUT_DISPATCH = ("tolist", "numpy", "cpu")  # on a CPU tensor, so no observer sees them
_recording: "SimulatedGraph | None" = None
runs_kernels = True  # not in a rehearsal


@contextmanager
def _recording_in(graph: "SimulatedGraph | None") -> Iterator["SimulatedGraph | None"]:
    """Record into this graph for a while, and yield the one that was being recorded before."""
    global _recording
    before, _recording = _recording, graph
    try:
        yield before
    finally:
        _recording = before


def launch(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Run what is a single kernel on a GPU. A graph records the call, and no observer sees inside it."""
    with _disable_current_modes(), _recording_in(None) as graph:
        if graph is not None:
            graph.add(partial(kernel, *args, **kwargs), tensors_in(args, kwargs))
        if runs_kernels:
            kernel(*args, **kwargs)


def _needs_values_on_host(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether the result, or its shape, depends on what the inputs hold."""
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    sized_by_values = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return sized_by_values or torch.Tag.data_dependent_output in op.tags


def _recompute(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor]) -> None:
    try:
        for old, new in zip(results, tensors_in(op(*args, **kwargs)), strict=True):
            old.copy_(new)
    except (IndexError, RuntimeError) as error:
        raise Violation("crash", f"{op} failed in a replayed graph: {error}", signature=f"{op}: {error}") from error


class SimulatedGraph:
    """A graph of CPU tensors. One counts as on the device if it is given as such, or computed from one that is."""

    def __init__(self, device_tensors: Iterable[Tensor]) -> None:
        self._on_device = {address(tensor) for tensor in device_tensors}
        self._nodes: list[Callable[[], Any]] = []

    def add(self, node: Callable[[], Any], device_tensors: Iterable[Tensor]) -> None:
        self._nodes.append(node)
        self._on_device.update(map(address, device_tensors))

    @contextmanager
    def recording(self) -> Iterator[None]:
        reads = {name: self._watched(getattr(Tensor, name)) for name in _READS_WITHOUT_DISPATCH}
        with _recording_in(self), patch.multiple(Tensor, **reads), OperationObserver(self._record):
            yield

    def capture(self, work: Callable[[], Tensor]) -> Tensor:
        with self.recording():
            return work()

    def replay(self) -> None:
        for node in self._nodes:
            node()

    def _holds_device_data(self, tensors: list[Tensor]) -> bool:
        return any(tensor.numel() and address(tensor) in self._on_device for tensor in tensors)

    def _forbid_read(self, name: str, tensors: list[Tensor]) -> None:
        if self._holds_device_data(tensors):
            place = describe_place(traceback.extract_stack())
            raise Violation("host-read", f"{name} reads a device tensor during graph capture{place}")

    def _watched(self, method: Callable[..., Any]) -> Any:
        def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if _recording is self:
                self._forbid_read(f".{method.__name__}()", [tensor])
            return method(tensor, *args, **kwargs)

        return watched

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        inputs, outputs = tensors_in(args, kwargs), tensors_in(result)
        if _needs_values_on_host(op, args, kwargs):
            self._forbid_read(str(op), inputs)
        written = outputs if self._holds_device_data(inputs) else []
        if op._schema.is_mutable:
            if torch.Tag.inplace_view not in op.tags:
                self.add(partial(op, *args, **kwargs), written)
        elif not set(map(address, outputs)) <= set(map(address, inputs)):  # a view launches nothing
            self.add(partial(_recompute, op, args, kwargs, outputs), written)
