"""Calls into ggml. Tensors stay opaque pointers, and its shapes list the fastest axis first."""

import ctypes
import os
import resource
from contextlib import ExitStack, suppress
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.subjects.ggml import BASE

CPU, GPU, INTEGRATED_GPU = 0, 1, 2  # kinds of device
FORWARD, INVERSE = 0, 1


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class _Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "get_type_traits": (ctypes.POINTER(_Traits), c_int),
    "commit": (c_char_p,),
    "init": (c_void_p, _Arena),
    "free": (None, c_void_p),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64),
    "permute": (c_void_p, c_void_p, c_void_p, c_int, c_int, c_int, c_int),
    "set_rows": (c_void_p,) * 5,
    "turbo_wht": (c_void_p, c_void_p, c_void_p, c_int, c_int, c_void_p),  # some forks ignore the last two
    "flash_attn_ext": (*(c_void_p,) * 6, c_float, c_float, c_float),
    "flash_attn_ext_set_prec": (None, c_void_p, c_int),
    "flash_attn_ext_add_sinks": (None, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_init_by_type": (c_void_p, c_int, c_char_p),
    "backend_name": (c_char_p, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@dataclass(frozen=True)
class Type:
    id: int
    name: str
    block: int
    block_bytes: int
    readable: bool  # as floats, by the host


@dataclass(frozen=True)
class Attention:
    """The operands of one flash attention. Every query sees the cells that its row of the mask leaves at zero."""

    queries: np.ndarray  # float32 [queries, heads, head_size]
    keys: np.ndarray  # uint8 [cells, kv_heads, row bytes]
    values: np.ndarray
    mask: np.ndarray  # float16 [queries, cells]
    key_type: Type
    value_type: Type
    scale: float
    rotate_queries: bool = False
    rotate_output: bool = False
    soft_cap: float = 0.0
    sinks: np.ndarray | None = None


class Library:
    def __init__(self, folder: Path, gpu: bool) -> None:
        """Load the build. Its backends are loaded by path first, since a build that was moved cannot find them."""
        ctypes.CDLL(str(folder / BASE), ctypes.RTLD_GLOBAL)
        for name in ("cpu", "blas", "cuda", "vulkan"):
            with suppress(OSError):
                ctypes.CDLL(str(folder / f"libggml-{name}.so"))
        self._library = ctypes.CDLL(str(folder / "libggml.so"))
        if any(folder.glob("libggml-cpu-*.so")):  # a build that picks its backends when it starts
            self.backend_load_all_from_path(bytes(folder))
        backends = (self.backend_init_by_type(kind, None) for kind in ((GPU, INTEGRATED_GPU) if gpu else (CPU,)))
        self.backend = next(filter(None, backends), None)
        if self.backend is None:
            raise HarnessError(f"the build in {folder} finds no {'GPU' if gpu else 'CPU backend'}")

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        return function

    def describe(self) -> dict[str, str]:
        return {"commit": self.commit().decode(), "backend": self.backend_name(self.backend).decode()}

    def type_at(self, id: int) -> Type:
        """Return the type with this id. No call tells how many there are, and one too many may end the process."""
        traits = self.get_type_traits(id).contents
        name = (traits.name or b"").decode(errors="replace")
        return Type(id, name, traits.block, traits.block_bytes, readable=name == "f32" or bool(traits.to_float))

    def has_rotation(self) -> bool:
        return hasattr(self._library, "ggml_turbo_wht")

    def to_float(self, type: Type, row: np.ndarray) -> np.ndarray:
        found = np.zeros(len(row) // type.block_bytes * type.block, np.float32)
        self.get_type_traits(type.id).contents.to_float(row.ctypes.data, found.ctypes.data, len(found))
        return found

    def stores(self, type: Type) -> bool:
        """Ask the backend whether it can store a row of 256 elements in this type."""
        cache = np.zeros((1, 256 // type.block * type.block_bytes), np.uint8)
        with _Graph(self) as graph:
            output = self._set_rows(graph, np.zeros((1, 256), np.float32), np.zeros(1, np.int64), cache, type)
            return bool(self.backend_supports_op(self.backend, output))

    def store(self, x: np.ndarray, cells: np.ndarray, cache: np.ndarray, type: Type) -> np.ndarray | None:
        """Store `x[i]` in `cells[i]`, and return the cache, or None if the backend declines."""
        with _Graph(self) as graph:
            output = self._set_rows(graph, x, cells, cache, type)
            if not self.backend_supports_op(self.backend, output):
                return None
            return graph.compute(output, np.empty_like(cache))

    def _set_rows(self, graph: "_Graph", x: np.ndarray, cells: np.ndarray, cache: np.ndarray, type: Type) -> int:
        """As in llama.cpp, a row has all the heads of one token."""
        target = graph.tensor(cache.reshape(1, len(cache), -1), type)
        rows, index = graph.tensor(x.reshape(1, len(x), -1)), graph.tensor(cells[None, None])
        return int(self.set_rows(graph.context, target, rows, index))

    def offers(self, attention: Attention) -> bool:
        with _Graph(self) as graph:
            return bool(self.backend_supports_op(self.backend, self._flash_attention(graph, attention)))

    def attend(self, attention: Attention) -> np.ndarray | None:
        """Return the attention's output, or None if the backend declines."""
        with _Graph(self) as graph:
            output = self._flash_attention(graph, attention)
            if not self.backend_supports_op(self.backend, output):
                return None
            if attention.rotate_output:
                output = self.turbo_wht(graph.context, output, INVERSE, 0, None)
            return graph.compute(output, np.empty_like(attention.queries))

    def _flash_attention(self, graph: "_Graph", a: Attention) -> int:
        queries = graph.tensor(a.queries)
        if a.rotate_queries:
            queries = self.turbo_wht(graph.context, queries, FORWARD, 0, None)
        operands = queries, graph.tensor(a.keys, a.key_type), graph.tensor(a.values, a.value_type)
        by_head = (self.permute(graph.context, operand, 0, 2, 1, 3) for operand in operands)
        output: int = self.flash_attn_ext(graph.context, *by_head, graph.tensor(a.mask[None]), a.scale, 0, a.soft_cap)
        self.flash_attn_ext_set_prec(output, 10)  # float32 sums, as llama.cpp asks for
        if a.sinks is not None:
            self.flash_attn_ext_add_sinks(output, graph.tensor(a.sinks[None, None]))
        return output


class _Graph(ExitStack):
    """One operation and its inputs, whose memory is freed at the end of a `with` block."""

    def __init__(self, ggml: Library) -> None:
        super().__init__()
        self._ggml = ggml
        self._inputs: dict[int, np.ndarray] = {}
        self.context = ggml.init(_Arena(2**22, None, True))
        self.callback(ggml.free, self.context)

    def tensor(self, data: np.ndarray, type: Type | None = None) -> int:
        """Add an input with three axes: of numbers, or of the bytes of a quantized type's rows."""
        width = data.shape[2] // type.block_bytes * type.block if type else data.shape[2]
        id = type.id if type else _plain_type(self._ggml, f"{data.dtype.kind}{8 * data.itemsize}")
        tensor: int = self._ggml.new_tensor_3d(self.context, id, width, data.shape[1], data.shape[0])
        self._inputs[tensor] = np.ascontiguousarray(data)
        return tensor

    def compute(self, output: int, into: np.ndarray) -> np.ndarray:
        ggml = self._ggml
        graph = ggml.new_graph(self.context)
        ggml.build_forward_expand(graph, output)
        if not (memory := ggml.backend_alloc_ctx_tensors(self.context, ggml.backend)):
            raise HarnessError("ggml is out of memory")
        self.callback(ggml.backend_buffer_free, memory)
        for tensor, data in self._inputs.items():
            ggml.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        if status := ggml.backend_graph_compute(ggml.backend, graph):
            raise Violation("crash", f"ggml's graph ended with status {status}", signature=f"status {status}")
        ggml.backend_tensor_get(output, into.ctypes.data, 0, into.nbytes)
        return into


@cache
def _plain_type(ggml: Library, name: str) -> int:
    return next(id for id in range(32) if ggml.type_at(id).name == name)


@cache
def _load(folder: Path, gpu: bool, log: Path) -> Library:
    os.environ.update(GGML_NO_BACKTRACE="1", OMP_WAIT_POLICY="passive")  # it takes four threads, however few cores
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    return Library(folder, gpu)


def call(folder: Path, gpu: bool, log: Path, method: str, *args: Any) -> Any:
    """Call a method of the library, in the worker process. What ggml prints goes to the log."""
    return getattr(_load(folder, gpu, log), method)(*args)
