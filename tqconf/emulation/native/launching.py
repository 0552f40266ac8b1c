"""Stand in for Triton's compiler and launcher. Triton itself still binds and specializes each launch's arguments."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler import make_backend

from tqconf.emulation.native.elements import cannot_emulate
from tqconf.emulation.native.to_c import translate
from tqconf.outcomes.errors import HarnessError
from tqconf.paths import CACHE
from tqconf.text.output import excerpt

_FLAGS = ["-O2", "-ftree-vectorize", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-w", "-shared", "-fPIC"]
_ARGUMENT_TYPES = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}  # any other goes as an integer of 64 bits


@cache
def _own_code() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def _triton_ir(source: Any, target: Any, options: dict[str, Any]) -> str:
    backend, context = make_backend(target), ir.context()
    parsed = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(parsed)
    module = source.make_ir(target, parsed, codegen, backend.get_module_map(), context)
    stages: dict[str, Callable[..., Any]] = {}
    backend.add_stages(stages, parsed, source.language)
    return str(stages["ttir"](module, {}).str_nodebug())


def _build(code: str, library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # another server may be building the same
        command = [os.environ.get("CC", "cc"), *_FLAGS, "-xc", "-", "-o", f"{folder}/kernel.so", "-lm"]
        try:
            subprocess.run(command, input=code, text=True, capture_output=True, check=True)
        except OSError as error:
            raise HarnessError(f"serving without a GPU needs a C compiler, as Triton does: {error}") from None
        except subprocess.CalledProcessError as error:
            raise HarnessError(f"{command[0]} cannot compile a kernel's C: {excerpt(error.stderr)}") from None
        os.replace(f"{folder}/kernel.so", library)


def _flattened(types: Iterable[Any], values: Iterable[Any]) -> Iterator[Any]:
    """Yield the arguments that a compiled kernel takes. It has no constants among them, and no tuples."""
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened(kind, value)
        elif kind != "constexpr":
            yield _ARGUMENT_TYPES.get(kind, ctypes.c_int64)(value.data_ptr() if kind[0] == "*" else value)


class NativeKernel:
    """As much of a compiled kernel as a launch needs. It is built at its first launch, so a warm-up costs nothing."""

    function = packed_metadata = None

    def __init__(self, source: Any, target: Any = None, options: Any = None, **_: Any) -> None:
        self._source, self._target, self._options = source, target, options
        self._launch: Callable[..., None] | None = None

    def _load(self) -> Callable[..., None]:
        source = self._source
        if self._options.get("launch_cooperative_grid"):
            raise cannot_emulate("programs that wait for each other")
        described = repr([source.fn.cache_key, source.signature, source.constants, self._target, triton.__version__])
        digest = hashlib.sha256(described.encode() + os.uname().machine.encode() + _own_code()).hexdigest()
        library = CACHE / "kernels" / f"{source.name}-{digest[:32]}.so"
        if not library.exists():
            _build(translate(_triton_ir(source, self._target, self._options)), library)
        return ctypes.PyDLL(str(library)).launch  # this keeps the GIL, since a kernel's arrays are static

    def launch_metadata(self, *_: Any) -> None:
        return None

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        self._launch = self._launch or self._load()
        types = self._source.signature.values()
        self._launch(int(x), int(y), int(z), *_flattened(types, rest[-len(types) :]))


def install() -> None:
    """Make launches run, in a process that compiles for an absent GPU."""
    triton.JITFunction.run = triton.JITFunction.compile_or_run
    triton.compiler.compile = NativeKernel
