"""Write tensors that are mostly zero as a safetensors file with holes, which take no room on disk."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

ELEMENT_BYTES = 2
PAGE_ELEMENTS = 256  # much less than the file system's page, with which a tensor's start is not aligned


@dataclass(frozen=True)
class Filled:
    values: np.ndarray
    places: tuple[np.ndarray, ...]  # on each axis of the whole


@dataclass(frozen=True)
class Sparse:
    """A tensor that is zero outside of one part."""

    shape: tuple[int, ...]
    part: Filled | None = None


def _write_part(file: BinaryIO, start: int, shape: tuple[int, ...], part: Filled) -> None:
    """Write only the pages that are not zero. Through a memory map, a full disk would end the process by SIGBUS."""
    indices = np.nonzero(part.values)
    places = tuple(places[index] for places, index in zip(part.places, indices, strict=True))
    page_of, place_in_page = np.divmod(np.ravel_multi_index(places, shape), PAGE_ELEMENTS)
    numbers, row_of = np.unique(page_of, return_inverse=True)
    pages = np.zeros((len(numbers), PAGE_ELEMENTS), "<f2")
    pages[row_of, place_in_page] = part.values[indices]
    for number, page in zip(numbers.tolist(), pages, strict=True):
        first = number * PAGE_ELEMENTS
        file.seek(start + ELEMENT_BYTES * first)
        file.write(page[: math.prod(shape) - first].tobytes())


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
                _write_part(file, data_start + starts[name], tensor.shape, tensor.part)
