"""Kernels under test, here in plain torch. From this folder: tqconf run --tq-subject=torch_kernels:TorchKernels"""

import torch
from torch import Tensor

from reference_kernels import oracle
from tqconf.subjects.api import Layer


class TorchKernels:
    def __init__(self, layer: Layer, device: torch.device) -> None:
        if layer.sinks:
            raise NotImplementedError("no sinks")  # a refusal, which only an optional requirement allows
        self.layer = layer
        self.slot_bytes = layer.format.size

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        live, size = slots >= 0, self.layer.page_size
        cache[slots[live] // size, slots[live] % size] = oracle.encode(keys[live], values[live], self.layer.format)

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        for i, length in enumerate(lengths.tolist()):
            keys, values = oracle.decode(cache[block_table[i]].flatten(0, 1)[:length], self.layer.format)
            out[i] = oracle.attention(queries[i : i + 1], keys, values, self.layer.scoring)[0]
