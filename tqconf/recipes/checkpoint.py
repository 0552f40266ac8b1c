"""The size of a checkpoint's weights, from the headers of its files. No weight is read."""

import glob
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import httpx
from huggingface_hub import get_safetensors_metadata
from huggingface_hub.errors import NotASafetensorsRepoError, SafetensorsParsingError
from safetensors import SafetensorError, safe_open

from tqconf.spec.deployment import WeightBytes

_Tensors = Iterator[tuple[str, Sequence[int], str]]  # the name, the shape and the type of each
_PARTS = {
    "drafter": r"(model\.)?mtp\..*",
    "encoders": r"(.*\.)?(visual|vision_\w+|audio_\w+|multi_modal_projector)\..*",
}
_NOT_AT_HAND = (OSError, ValueError, KeyError, SafetensorError)
_NOT_ON_THE_HUB = (httpx.HTTPError, NotASafetensorsRepoError, SafetensorsParsingError)


def _in_a_folder(folder: Path) -> _Tensors:
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    for file in files:
        with safe_open(folder / file, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                tensor = tensors.get_slice(name)
                yield name, tensor.get_shape(), tensor.get_dtype()


def _on_the_hub(repository: str, revision: str | None) -> _Tensors:
    for file in get_safetensors_metadata(repository, revision=revision).files_metadata.values():
        yield from ((name, tensor.shape, tensor.dtype) for name, tensor in file.tensors.items())


def weights_in(source: Path | str, revision: str | None = None) -> WeightBytes | None:
    """Return the weights of a folder or of a repository on the Hub. None if any of its files is not at hand."""
    sizes: Counter[str] = Counter()
    with suppress(*_NOT_AT_HAND, *_NOT_ON_THE_HUB):
        for name, shape, dtype in _in_a_folder(source) if isinstance(source, Path) else _on_the_hub(source, revision):
            part = next((part for part, names in _PARTS.items() if re.fullmatch(names, name)), "language_model")
            bits = re.search(r"\d+", dtype)  # as in BF16 and F8_E4M3
            sizes[part] += math.prod(shape) * int(bits[0] if bits else 8) // 8
        return WeightBytes(sizes["language_model"], sizes["encoders"], sizes["drafter"]) if sizes else None
    return None


def weights_of_gguf(path: Path) -> WeightBytes:
    """Return the size of a GGUF, which may be the first of several parts."""
    parts = path.parent.glob(re.sub(r"\d{5}(?=-of-\d{5})", "?????", glob.escape(path.name)))
    return WeightBytes(sum(part.stat().st_size for part in parts), 0, 0)
