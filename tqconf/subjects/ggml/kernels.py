"""ggml's `set_rows` and flash attention behind the suite's `Kernels`. A preset is a cache type, or `keys+values`."""

import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reference_kernels import ggml
from reference_kernels.codecs import RowFormat
from tqconf.core.blame import blame_for_death
from tqconf.core.errors import HarnessError, Refused, Violation
from tqconf.core.worker import WorkerDied, WorkerProcess
from tqconf.spec.attention import Layer
from tqconf.spec.target import Target
from tqconf.subjects.ggml import library, library_folder
from tqconf.subjects.ggml.library import Attention, Type

TYPES = ("q8_0", "q4_0", "turbo4", "turbo3", "turbo2")
MIXED = ("q8_0+q4_0", "q8_0+turbo4", "q8_0+turbo3", "q8_0+turbo2", "turbo3+q8_0", "turbo3+turbo2")
MOST_TYPES = 128
CELL_PADDING = 256  # llama.cpp attends to a multiple of this
# A query may be quantized to q8_0 for the product. That is worst where one element has all of a block's energy.
Q8_ROUNDOFF = math.sqrt(ggml.BLOCK / 12) / 127


def _type_names(preset: str) -> tuple[str, str]:
    keys, _, values = preset.partition("+")
    return keys, values or keys


class GgmlSubject:
    def __init__(self, target: Target) -> None:
        self.on_gpu = target.gpu is not None
        self._folder = library_folder(target.subject)
        self._worker = WorkerProcess()
        self._log = tempfile.NamedTemporaryFile(prefix="tqconf-ggml-")  # noqa: SIM115
        self._facts: dict[str, str] = self.call("describe")
        self.types = self._find_types()
        known = [preset for preset in (*TYPES, *MIXED) if set(_type_names(preset)) <= self.types.keys()]
        self.presets = tuple(preset for preset in known if preset in TYPES or self._offered(preset))
        if not self.presets:
            raise HarnessError(f"the build has none of the types {', '.join(TYPES)}")
        self._facts["not offered"] = ", ".join(preset for preset in known if preset not in self.presets) or "none"

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of `Library` in the worker. An abort fails this call, and the next gets a new process."""
        self._log.truncate(0)
        try:
            return self._worker.call(library.call, self._folder, self.on_gpu, Path(self._log.name), method, *args)
        except WorkerDied as died:
            if isinstance(blamed := blame_for_death(died.death), HarnessError):
                raise blamed from None
            said = Path(self._log.name).read_text(errors="replace").strip().splitlines()
            words = " ".join(said[-4:]) or "without a word, as on a segmentation fault"
            raise Violation("crash", f"ggml ended its process: {words} (at its end, it {died.death})") from None

    def _find_types(self) -> dict[str, Type]:
        found: dict[str, Type] = {}
        with suppress(Violation):
            for id in range(MOST_TYPES):
                if (type := self.call("type_at", id)).name in TYPES:
                    found.setdefault(type.name, type)
                if len(found) == len(TYPES):
                    break
        return found

    def _offered(self, preset: str) -> bool:
        """Ask whether the build has a kernel for a mixed pair. If asking aborts, the pair is left for cases to fail."""
        types = [self.types[name] for name in _type_names(preset)]
        keys, values = (np.zeros((CELL_PADDING, 1, ggml.GROUP // t.block * t.block_bytes), np.uint8) for t in types)
        queries = np.zeros((1, 1, ggml.GROUP), np.float32)
        mask = np.zeros((1, CELL_PADDING), np.float16)
        attention = Attention(queries, keys, values, mask, types[0], types[1], scale=1, rotate_queries=False)
        with suppress(Violation):
            return bool(self.call("offers", attention))
        return True

    def describe(self) -> dict[str, str]:
        blocks = ", ".join(f"{t.name} ({t.block} in {t.block_bytes} bytes)" for t in self.types.values())
        return {"path": str(self._folder), "types": blocks} | self._facts

    def kernels(self, layer: Layer) -> "GgmlKernels":
        return GgmlKernels(self, layer, rotate_queries=not _rotates_queries_itself(self, layer.preset))

    def codec(self, type: Type, head_size: int) -> ggml.Turbo | ggml.Uniform:
        found = ggml.codec(type.name, type.block, type.block_bytes, head_size)
        if found is None:
            raise HarnessError(f"the suite knows no {type.name} with {type.block} elements in {type.block_bytes} bytes")
        return replace(found, table=self._levels(type, found)) if isinstance(found, ggml.Turbo) else found

    def _levels(self, type: Type, codec: ggml.Turbo) -> tuple[float, ...] | None:
        """Read a turbo type's levels back from the build. They differ by build, and are judged by their distortion.

        Returns None if the host's decoder is no plain lookup, which in some forks says nothing about their GPU's.
        """
        codes = torch.arange(ggml.GROUP)[None] % 2**codec.bits
        decoded = self.call("to_float", type, codec.write(torch.ones(1, 1), codes).numpy()).reshape(-1, 2**codec.bits)
        plain = (decoded == decoded[0]).all() and all(low < high for low, high in pairwise(decoded[0]))
        return tuple(decoded[0].tolist()) if plain else None


class GgmlKernels:
    """Store and decode as llama.cpp does: requests share one array of cells, and a mask tells theirs apart."""

    def __init__(self, build: GgmlSubject, layer: Layer, *, rotate_queries: bool) -> None:
        if layer.window or layer.alibi_slopes:
            raise Refused("llama.cpp puts windows and ALiBi's distances into the mask, outside its kernels")
        self._build = build
        self._layer = layer
        self._types = key_type, value_type = [build.types[name] for name in _type_names(layer.preset)]
        self._rotate_queries = rotate_queries and key_type.rotated
        unit = ggml.GROUP if key_type.rotated or value_type.rotated else 1
        self._width = math.ceil(layer.head_size / unit) * unit
        keys, values = (ggml.Padded(build.codec(type, self._width), layer.head_size) for type in (key_type, value_type))
        self.format = RowFormat(keys, values, Q8_ROUNDOFF if build.on_gpu or not key_type.rotated else 0)
        self.slot_bytes = self.format.size

    def _padded(self, x: Tensor) -> np.ndarray:
        return pad(x.float(), (0, self._width - x.shape[-1])).contiguous().numpy()

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        live = slots >= 0
        for x, rows, type in zip((keys, values), self.format.rows(cache), self._types, strict=True):
            cells = rows.flatten(0, 1).contiguous().numpy()
            stored = self._build.call("store", self._padded(x[live]), slots[live].numpy(), cells, type)
            rows.copy_(torch.from_numpy(stored).view(rows.shape))

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        cells = cache.flatten(0, 1)
        size = self._layer.page_size
        scoring = self._layer.scoring
        seen = torch.zeros(len(queries), math.ceil(len(cells) / CELL_PADDING) * CELL_PADDING, dtype=torch.bool)
        for row, pages, length in zip(seen, block_table, lengths, strict=True):
            row[(pages[:, None] * size + torch.arange(size)).flatten()[:length]] = True
        # llama.cpp's unused cells hold zeros or old tokens, never NaN, so here they hold a copy of a used one.
        used = seen.any(0)
        keys, values = self.format.rows(cells[torch.where(used, torch.arange(len(used)), used.nonzero()[0])])
        attention = Attention(
            self._padded(queries),
            keys.numpy(),
            values.numpy(),
            torch.where(seen, 0, -math.inf).half().numpy(),
            key_type=self._types[0],
            value_type=self._types[1],
            scale=scoring.scale,
            rotate_queries=self._rotate_queries,
            soft_cap=scoring.soft_cap or 0,
            sinks=np.array(scoring.sinks, np.float32) if scoring.sinks else None,
        )
        out.copy_(torch.from_numpy(self._build.call("attend", attention))[..., : out.shape[-1]])


@cache
def _rotates_queries_itself(build: GgmlSubject, preset: str) -> bool:
    """Tell whether attention finds a key from a plain query. Other forks rotate queries in their graph."""
    if not build.types[_type_names(preset)[0]].rotated:
        return False
    kernels = GgmlKernels(build, Layer(preset, query_heads=1, kv_heads=1, page_size=2), rotate_queries=False)
    x = torch.randn(1, 1, ggml.GROUP, generator=torch.Generator().manual_seed(0))
    cache = kernels.format.encode(torch.cat([x, -x]), torch.cat([x, -x]))[None]
    out = torch.zeros_like(x)
    with suppress(Violation):  # the cases will meet it again
        kernels.decode(x / 4, cache, torch.zeros(1, 1, dtype=torch.int32), torch.tensor([2]), out)
    return bool((out * x).sum() > 0.8 * x.square().sum())
