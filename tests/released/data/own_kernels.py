"""Classes as a user of the first release wrote them. They use every public Python name."""

import torch

from reference_kernels import oracle
from reference_kernels.codecs import Codec, RowFormat
from reference_kernels.formats import SlotFormat
from reference_kernels.oracle import Scoring, attention, decode, encode
from tqconf.subjects.api import Kernels, Layer


class Plain(Kernels):
    def __init__(self, layer: Layer, device):
        if layer.sinks:
            raise NotImplementedError("no sinks")
        assert layer.query_heads % layer.kv_heads == 0
        assert layer.dtype.is_floating_point
        assert layer.splits > 0
        assert layer.format == SlotFormat.of(layer.preset, layer.head_size)
        self.layer, self.slot_bytes = layer, layer.format.size

    def store(self, keys, values, cache, slots):
        live, size = slots >= 0, self.layer.page_size
        cache[slots[live] // size, slots[live] % size] = encode(keys[live], values[live], self.layer.format)

    def decode(self, queries, cache, block_table, lengths, out):
        given = self.layer.scoring
        scoring = Scoring(given.scale, given.soft_cap, given.alibi_slopes, given.window, given.sinks)
        for i, length in enumerate(lengths.tolist()):
            keys, values = decode(cache[block_table[i]].flatten(0, 1)[:length], self.layer.format)
            out[i] = attention(queries[i : i + 1], keys, values, scoring)[0]


class Flawed(Plain):
    """It fails in each way that a baseline tells apart: by a measured error, and by two different crashes."""

    def __init__(self, layer, device):
        super().__init__(layer, device)
        self.slot_bytes += 2 * (layer.preset == "k3v4_nc")

    def decode(self, queries, cache, block_table, lengths, out):
        if self.layer.window:
            raise KeyError(3)
        super().decode(queries, cache, block_table, lengths, out)
        out *= 1.5 if self.layer.soft_cap else 1


class Halves(Codec):
    distortion = 0.0

    def __init__(self, head_size):
        self.head_size = head_size

    @property
    def size(self):
        return 2 * self.head_size

    def encode(self, x):
        return x.half().contiguous().view(torch.uint8)

    def decode(self, rows):
        return rows.contiguous().view(torch.float16).double()


class OwnLayout:
    presets = ("halves",)

    def __init__(self, layer, device):
        assert layer.preset == "halves"
        codec = Halves(layer.head_size)
        self.layer, self.format = layer, RowFormat(codec, codec, score_roundoff=0.0, value_roundoff=0.0)
        self.slot_bytes = self.format.size

    def store(self, keys, values, cache, slots):
        live, size = slots >= 0, self.layer.page_size
        cache[slots[live] // size, slots[live] % size] = self.format.encode(keys[live], values[live])

    def decode(self, queries, cache, block_table, lengths, out):
        for i, length in enumerate(lengths.tolist()):
            keys, values = self.format.decode(cache[block_table[i]].flatten(0, 1)[:length])
            out[i] = oracle.attention(queries[i : i + 1], keys, values, self.layer.scoring)[0]
