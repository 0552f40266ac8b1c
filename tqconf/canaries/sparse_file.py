"""Write tensors that are mostly zero as a safetensors file with holes, which take no room on disk."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Filled:
    values: np.ndarray
    places: tuple[np.ndarray, ...]  # on each axis of the whole


@dataclass(frozen=True)
class Sparse:
    """A tensor that is zero outside of one part."""

    shape: tuple[int, ...]
    part: Filled | None = None


def _write_part(whole: np.ndarray, part: Filled) -> None:
    """Write only the elements that are not zero, so that no other page of the file is touched."""
    indices = np.nonzero(part.values)
    whole[tuple(places[index] for places, index in zip(part.places, indices, strict=True))] = part.values[indices]


def save_sparse(tensors: dict[str, Sparse], path: Path) -> None:
    """Write the parts in float16. A tensor of zeros is declared as bfloat16, so that a server need not convert it."""
    entries = {}
    starts = {}
    size = 0
    for name, tensor in sorted(tensors.items()):
        starts[name] = size
        size += ELEMENT_BYTES * math.prod(tensor.shape)
        dtype = "F16" if tensor.part else "BF16"
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [starts[name], size]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        data_start = file.tell()
        file.truncate(data_start + size)
    for name, tensor in tensors.items():
        if tensor.part:
            _write_part(np.memmap(path, "<f2", "r+", data_start + starts[name], tensor.shape), tensor.part)
