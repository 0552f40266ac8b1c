"""The DGX Spark port's 4-bit kernels as a subject. Run it where that port's vLLM is installed.

It follows the port's own variables: TQ_OUTLIER_FRAC, and TQ_NO_INCREMENTAL for the path that CUDA graphs capture.
"""

import os
from importlib.util import find_spec

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.turboquant import TurboQuantConfig, TurboQuantState
from vllm.v1.attention.ops.cuda_turboquant_decode import cuda_wph_paged_decode
from vllm.v1.attention.ops.triton_fused_turboquant import fused_hadamard_encode_and_store, fused_paged_decode

from reference_kernels import oracle
from reference_kernels.codecs import RowFormat
from reference_kernels.spark import Spark
from tqconf.subjects.api import Layer

SEEDS = 42, 10042  # of the first layer's keys and values
BFLOAT16_ROUNDOFF = 2**-8  # the port unpacks to that, whatever the model's dtype


class SparkKernels:
    presets = ("triton", "wph") if torch.cuda.is_available() and find_spec("turboquant_wph_ext") else ("triton",)

    def __init__(self, layer: Layer, device: torch.device) -> None:
        if layer.soft_cap or layer.alibi_slopes or layer.window or layer.sinks:
            raise NotImplementedError("the port's kernels only unpack, and leave attention to vLLM")
        self.layer, fraction = layer, float(os.environ.get("TQ_OUTLIER_FRAC", "0.15"))
        configs = [TurboQuantConfig(bit_width=4, seed=seed, outlier_fraction=fraction) for seed in SEEDS]
        self.states = [TurboQuantState(config, layer.head_size, 0, device) for config in configs]
        keys, values = (Spark(layer.head_size, s.config.seed, tuple(range(s.n_outliers))) for s in self.states)
        self.format = RowFormat(keys, values, BFLOAT16_ROUNDOFF, BFLOAT16_ROUNDOFF)
        self.slot_bytes = self.format.size

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        live, size = slots >= 0, self.layer.page_size
        places = slots[live].long() // size, slots[live].long() % size
        for x, rows, state in zip((keys[live], values[live]), self.format.rows(cache), self.states, strict=True):
            outliers, others = x.split([state.n_outliers, state.normal_size], -1)
            fused_hadamard_encode_and_store(others, outliers, state.sign_flips, state.boundaries, rows, *places)

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        wph = self.layer.preset == "wph" and self.states[0].wph_supported
        unpack, pages = cuda_wph_paged_decode if wph else fused_paged_decode, block_table.flatten()
        longest = int(lengths.max()) if os.environ.get("TQ_NO_INCREMENTAL") == "1" else 0
        unpacked = []
        for rows, s in zip(self.format.rows(cache), self.states, strict=True):
            sizes = s.head_size, s.normal_size, s.n_outliers, (s.normal_size + 1) // 2
            x = unpack(rows, pages, s.sign_flips, s.codebook, s.normal_idx, s.outlier_idx, *sizes, longest)
            unpacked.append(x.view(len(queries), -1, *x.shape[2:]))
        for i, length in enumerate(lengths.tolist()):
            keys, values = (x[i, :length] for x in unpacked)
            out[i] = oracle.attention(queries[i : i + 1], keys, values, self.layer.scoring)[0]
