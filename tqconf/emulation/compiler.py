"""Compile kernels for a GPU that is not there. The subject's own launchers run, so the variants are its own."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Resources:
    kernel: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def _skip(function: Any, *args: Any, **kwargs: Any) -> None:
    """Ignore a launch outside `compiling`."""


def install(arch: int) -> None:
    """Make Triton target this architecture. From here on, launches in this process do nothing."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.autotuner import Autotuner

    triton.runtime.driver.set_active(_AbsentGpu(GPUTarget("cuda", arch, 32)))
    triton.JITFunction.compile_or_run = triton.JITFunction.run
    triton.JITFunction.run = _skip
    Autotuner._bench = lambda *args, **kwargs: [0.0]  # nothing can be timed, so the first configuration wins


def _resources(kernel: Any) -> Resources:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    fields = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    return Resources(kernel.name, kernel.metadata.shared, int(fields["REG"]), int(fields["STACK"]))


@contextmanager
def compiling() -> Iterator[list[Resources]]:
    """Compile each kernel that is launched, and list what it needs."""
    import triton

    compiled: list[Resources] = []

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> None:
        compiled.append(_resources(function.compile_or_run(*args, **kwargs | {"warmup": True})))

    triton.JITFunction.run = compile_only
    try:
        yield compiled
    finally:
        triton.JITFunction.run = _skip
