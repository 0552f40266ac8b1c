"""A Nemotron-H of Mamba-2 and attention layers, as llama.cpp wants it."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from tqconf.canaries.hybrid_layers import Weights


def convert(writer: Any, config: dict[str, Any], weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    pattern = config["hybrid_override_pattern"]
    writer.add_block_count(len(pattern))
    writer.add_head_count_kv([config["num_key_value_heads"] if kind == "*" else 0 for kind in pattern])
    writer.add_feed_forward_length([0] * len(pattern))
    writer.add_ssm_conv_kernel(config["conv_kernel"])
    writer.add_ssm_state_size(config["ssm_state_size"])
    writer.add_ssm_group_count(config["n_groups"])
    writer.add_ssm_time_step_rank(config["mamba_num_heads"])
    writer.add_ssm_inner_size(config["mamba_num_heads"] * config["mamba_head_dim"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.NEMOTRON_H, len(pattern))
    for name, x in weights.items():
        match name.partition(".mixer.")[2]:  # ggml takes these only as float32
            case "conv1d.weight":
                x = x[:, 0].astype(np.float32)
            case "A_log":
                x = -np.exp(x.astype(np.float32))[:, None]
            case "D":
                x = x.astype(np.float32)[:, None]
            case "norm.weight":
                x = x.astype(np.float32).reshape(config["n_groups"], -1)
        yield str(names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))), x
