"""Plain PyTorch kernels in the forks' layouts, right and wrong. A preset names one of each."""

from dataclasses import replace

import torch

from reference_kernels import oracle
from reference_kernels.codecs import RowFormat
from reference_kernels.ggml import Turbo
from reference_kernels.spark import Spark

TURBO4 = Turbo(128, 4, reserved=2)
NARROW = replace(TURBO4, table=tuple((0.68 * TURBO4.levels).tolist()))
CODECS = {
    "turbo2": Turbo(128, 2, block=32),
    "turbo3": Turbo(128, 3),
    "turbo4": TURBO4,
    "spark": Spark(128, 42),
    "narrow": NARROW,
    "spark_15": Spark(128, 42, tuple(range(19))),
    "stub": Turbo(128, 3, block=32),
    "shifted": TURBO4,
    "rescaled": TURBO4,
}


def encode(preset, x):
    codec = CODECS[preset]
    if preset == "stub":
        return codec.write(x.norm(dim=-1)[..., None, None], torch.zeros_like(x).long()[..., None, :])
    if preset == "shifted":  # thresholds that are a twentieth of a deviation off
        return replace(codec, table=tuple((codec.levels + 0.05 / 128**0.5).tolist())).encode(x)
    return codec.encode(x * 1.004 if preset == "rescaled" else x)


class Rows:
    presets = tuple(CODECS)

    def __init__(self, layer, device):
        self.layer, self.format = layer, RowFormat(CODECS[layer.preset], CODECS[layer.preset])
        self.slot_bytes = self.format.size

    def store(self, keys, values, cache, slots):
        live, size = slots >= 0, self.layer.page_size
        rows = [encode(self.layer.preset, x[live].double()) for x in (keys, values)]
        cache[slots[live] // size, slots[live] % size] = torch.cat(rows, -1)

    def decode(self, queries, cache, block_table, lengths, out):
        for i, length in enumerate(lengths.tolist()):
            keys, values = self.format.decode(cache[block_table[i]].flatten(0, 1)[:length])
            out[i] = oracle.attention(queries[i : i + 1], keys, values, self.layer.scoring)[0]
