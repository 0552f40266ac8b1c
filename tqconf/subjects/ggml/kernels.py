"""ggml's `set_rows` and flash attention behind the suite's `Kernels`. A preset is a cache type, or `keys+values`."""

import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reference_kernels import ggml
from reference_kernels.codecs import RowFormat
from tqconf.machine.worker import WorkerDied, WorkerProcess
from tqconf.outcomes.blame import blame_for_death
from tqconf.outcomes.errors import HarnessError, Refused, Violation
from tqconf.spec.attention import Declined, Layer, RowType
from tqconf.spec.target import Target
from tqconf.subjects.ggml import library, library_folder
from tqconf.subjects.ggml.cache_types import find_cache_types
from tqconf.subjects.ggml.library import Attention, Type

# These get every kernel case, where the build has them. Any other type or pair gets only those of test_type_pairs.py.
TYPES = ("q8_0", "q4_0", "turbo4", "turbo3", "turbo2")
MIXED = ("q8_0+q4_0", "q8_0+turbo4", "q8_0+turbo3", "q8_0+turbo2", "turbo3+q8_0", "turbo3+turbo2")
CELL_PADDING = 256  # llama.cpp attends to a multiple of this
# A query may be quantized to q8_0 for the product. That is worst where one element has all of a block's energy.
Q8_ROUNDOFF = math.sqrt(ggml.BLOCK / 12) / 127
HALF_ROUNDOFF = 2**-11
WITHOUT_LAYOUT = (
    "checked for crashes, stray writes, NaNs, the error and gain of what attention reads back, and attention over "
    "that; not checked for their bytes or their exact distortion"
)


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
        self.by_name, found_how = find_cache_types(self._folder, self.call, always=TYPES)
        self.unknown = [name for name, t in self.by_name.items() if not ggml.codec(name, t.block, t.block_bytes, 256)]
        with_layout = self.by_name.keys() - self.unknown
        known = [preset for preset in (*TYPES, *MIXED) if set(_type_names(preset)) <= with_layout]
        self.presets = tuple(preset for preset in known if preset in TYPES or self.offers(preset))
        if not self.presets:
            raise HarnessError(f"the build has none of the types {', '.join(TYPES)} in a layout that the suite knows")
        self.types = tuple(name for name in self.by_name if name not in self.presets)
        self.pairs = tuple(f"{keys}+{values}" for keys, values in product(self.by_name, repeat=2))
        self._facts |= found_how
        self._facts["not offered"] = ", ".join(pair for pair in self.pairs if not self.offers(pair)) or "none"
        self._facts["all kernel cases"] = ", ".join(self.presets)
        self._facts["unknown layouts"] = f"{', '.join(self.unknown)}: {WITHOUT_LAYOUT}" if self.unknown else "none"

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
            message = f"ggml ended its process: {words} (at its end, it {died.death})"
            raise Violation("crash", message, signature=words if said else died.death.signature) from None

    def offers(self, preset: str) -> bool:
        """Ask whether the build has attention for a pair. If asking aborts, the pair is left for cases to fail."""
        types = [self.by_name[name] for name in _type_names(preset)]
        width = math.lcm(ggml.GROUP, *(type.block for type in types))
        keys, values = (np.zeros((CELL_PADDING, 1, width // t.block * t.block_bytes), np.uint8) for t in types)
        queries = np.zeros((1, 1, width), np.float32)
        mask = np.zeros((1, CELL_PADDING), np.float16)
        with suppress(Violation):
            return bool(self.call("offers", Attention(queries, keys, values, mask, types[0], types[1], scale=1)))
        return True

    def describe(self) -> dict[str, str]:
        blocks = ", ".join(f"{t.name} ({t.block} in {t.block_bytes} bytes)" for t in self.by_name.values())
        return {"path": str(self._folder), "types": blocks} | self._facts

    def kernels(self, layer: Layer) -> "GgmlKernels":
        keys, values = _type_names(layer.preset)
        rotate_queries = self.may_be_rotated(keys) and not _finds_keys(self, self._pair_to_probe(keys, layer.preset))
        rotate_output = self.may_be_rotated(values)
        if rotate_output and values in self.unknown:
            rotate_output = not _returns_values(self, self._pair_to_probe(values, layer.preset))
        return GgmlKernels(self, layer, rotate_queries=rotate_queries, rotate_output=rotate_output)

    def may_be_rotated(self, name: str) -> bool:
        """Tell whether a type may need the fork's rotation in the graph. Only a probe tells for an unknown layout."""
        return bool(self.call("has_rotation")) if name in self.unknown else name.startswith("turbo")

    def _pair_to_probe(self, name: str, preset: str) -> str:
        """Prefer the type with itself. A graph rotates by type, so a pair that needs another rotation is wrong."""
        return name if self.offers(name) else preset

    def codec(self, type: Type, head_size: int) -> ggml.Known | None:
        found = ggml.codec(type.name, type.block, type.block_bytes, head_size)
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

    def __init__(
        self, build: GgmlSubject, layer: Layer, *, rotate_queries: bool = False, rotate_output: bool = False
    ) -> None:
        if layer.window or layer.alibi_slopes:
            raise Refused("llama.cpp puts windows and ALiBi's distances into the mask, outside its kernels")
        self._build = build
        self._layer = layer
        self._types = key_type, value_type = [build.by_name[name] for name in _type_names(layer.preset)]
        self._rotate_queries = rotate_queries
        self._rotate_output = rotate_output
        unit = ggml.GROUP if any(build.may_be_rotated(type.name) for type in self._types) else 1
        self._width = math.ceil(layer.head_size / unit) * unit
        if self._width % key_type.block or self._width % value_type.block:
            raise Declined(f"a head of {layer.head_size} is not whole blocks of {layer.preset}")
        self.row_types = keys, values = self._row_type(key_type), self._row_type(value_type)
        self.slot_bytes = keys.size + values.size
        if keys.codec and values.codec:
            exact_queries = build.may_be_rotated(keys.name) and not build.on_gpu
            self.format = RowFormat(keys.codec, values.codec, 0 if exact_queries else Q8_ROUNDOFF)

    def _row_type(self, type: Type) -> RowType:
        codec = self._build.codec(type, self._width)
        size = self._width // type.block * type.block_bytes
        return RowType(type.name, size, codec and ggml.Padded(codec, self._layer.head_size))

    def roundoffs(self, tokens: int) -> tuple[float, float]:
        """Return the roundoffs of scores and of values.

        On the CPU, such a query loses only its block's sum, in float16. That is multiplied by a key's minimum, which
        is up to four times a typical element. Other kernels may rotate or scale a query before they quantize it.
        With f16 values the CPU keeps the output in float16, and rounds it up to twice for each token.
        """
        keys, values = self.row_types
        scores = Q8_ROUNDOFF if self._build.on_gpu or keys.codec is None else 4 * HALF_ROUNDOFF
        return scores, HALF_ROUNDOFF * math.sqrt(2 * tokens) if values.name == "f16" else 0

    def _call(self, method: str, *args: Any) -> Tensor:
        """Call the library, and name the pair in what goes wrong."""
        pair = f"{self._types[0].name} keys and {self._types[1].name} values"
        try:
            result = self._build.call(method, *args)
        except Violation as violation:
            raise replace(violation, message=f"with {pair}, {violation.message}") from None
        if result is None:
            raise Declined(f"the backend declines to {method} with {pair} at this shape")
        return torch.from_numpy(result)

    def _rows(self, slots: Tensor) -> tuple[Tensor, ...]:
        return slots.split_with_sizes([type.size for type in self.row_types], -1)

    def _padded(self, x: Tensor) -> np.ndarray:
        return pad(x.float(), (0, self._width - x.shape[-1])).contiguous().numpy()

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        live = slots >= 0
        for x, rows, type in zip((keys, values), self._rows(cache), self._types, strict=True):
            cells = rows.flatten(0, 1).contiguous().numpy()
            stored = self._call("store", self._padded(x[live]), slots[live].numpy(), cells, type)
            rows.copy_(stored.view(rows.shape))

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        cells = cache.flatten(0, 1)
        size = self._layer.page_size
        scoring = self._layer.scoring
        seen = torch.zeros(len(queries), math.ceil(len(cells) / CELL_PADDING) * CELL_PADDING, dtype=torch.bool)
        slots = (block_table[..., None] * size + torch.arange(size)).flatten(1)
        requests, positions = (torch.arange(slots.shape[1]) < lengths[:, None]).nonzero(as_tuple=True)
        seen[requests, slots[requests, positions]] = True
        # llama.cpp's unused cells hold zeros or old tokens, never NaN, so here they hold a copy of a used one.
        used = seen.any(0)
        keys, values = self._rows(cells[torch.where(used, torch.arange(len(used)), used.nonzero()[0])])
        attention = Attention(
            self._padded(queries),
            keys.numpy(),
            values.numpy(),
            torch.where(seen, 0, -math.inf).half().numpy(),
            key_type=self._types[0],
            value_type=self._types[1],
            scale=scoring.scale,
            rotate_queries=self._rotate_queries,
            rotate_output=self._rotate_output,
            soft_cap=scoring.soft_cap or 0,
            sinks=np.array(scoring.sinks, np.float32) if scoring.sinks else None,
        )
        out.copy_(self._call("attend", attention)[..., : out.shape[-1]])


def _probe(build: GgmlSubject, preset: str) -> tuple[Tensor, Tensor, Tensor]:
    """Store x and -x as both keys and values, and attend with a query like x, with no rotation in the graph.

    Returns x, the output over its own cell, and that over both cells. After an abort, which the cases will meet
    again, the outputs are zero.
    """
    width = math.lcm(ggml.GROUP, *(build.by_name[name].block for name in _type_names(preset)))
    kernels = GgmlKernels(build, Layer(preset, width, query_heads=1, kv_heads=1, page_size=2))
    x = torch.randn(1, 1, width, generator=torch.Generator().manual_seed(0))
    both, out = torch.cat([x, -x]), torch.zeros(2, 1, width)
    cache = torch.zeros(1, 2, 1, kernels.slot_bytes, dtype=torch.uint8)
    with suppress(Violation, Declined):
        if all(type.codec for type in kernels.row_types):  # the build's own encoder may be a stub
            cache[0] = kernels.format.encode(both, both)
        else:
            kernels.store(both, both, cache, torch.arange(2))
        kernels.decode(torch.cat([x, x]) / 4, cache, torch.zeros(2, 1, dtype=torch.int32), torch.tensor([1, 2]), out)
    return x, out[0], out[1]


@cache
def _finds_keys(build: GgmlSubject, preset: str) -> bool:
    """Tell whether attention finds a key from a plain query. Other forks rotate queries in their graph."""
    _, alone, beside_its_opposite = _probe(build, preset)
    return bool((beside_its_opposite * alone).sum() > 0.8 * alone.square().sum())


@cache
def _returns_values(build: GgmlSubject, preset: str) -> bool:
    """Tell whether attention returns a value as it was stored, and not rotated."""
    x, alone, _ = _probe(build, preset)
    return bool(torch.cosine_similarity(alone, x, dim=-1) > 0.5)
