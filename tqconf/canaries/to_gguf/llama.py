"""A Llama, as llama.cpp wants it."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from tqconf.canaries.hybrid_layers import Weights


def convert(writer: Any, config: dict[str, Any], weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, x in weights.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring rows together, not a head's halves
            x = x.reshape(-1, 2, config["head_dim"] // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        yield str(names.get_name(name, (".weight",))), x
