"""A Qwen3.5, with or without its MTP head, as llama.cpp wants it."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from tqconf.canaries.hybrid_layers import Weights

_MTP_TENSORS = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}


def _describe(writer: Any, config: dict[str, Any], *, has_mtp: bool) -> None:
    """Write the settings. llama.cpp counts the MTP head as one more layer."""
    rope = config["rope_parameters"]
    mtp_layers = config["mtp_num_hidden_layers"] if has_mtp else 0
    writer.add_block_count(config["num_hidden_layers"] + mtp_layers)
    if has_mtp:
        writer.add_nextn_predict_layers(mtp_layers)
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _delta_net_tensor(config: dict[str, Any], name: str, x: np.ndarray) -> np.ndarray:
    """Convert a tensor of Gated DeltaNet. Its value heads lie by key head, and ggml deals them out to those in turn."""
    heads = np.arange(config["linear_num_value_heads"]).reshape(config["linear_num_key_heads"], -1).T.ravel()
    values = np.arange(len(heads) * config["linear_value_head_dim"]).reshape(len(heads), -1)[heads].ravel()
    queries_and_keys = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    channels = np.r_[:queries_and_keys, queries_and_keys + values]
    match name.removesuffix(".weight"):
        case "in_proj_qkv":
            x = x[channels]
        case "conv1d":
            x = x[channels, 0].astype(np.float32)  # ggml's convolution takes no other type
        case "in_proj_z":
            x = x[values]
        case "out_proj":
            x = x[:, values]
        case "in_proj_a" | "in_proj_b" | "dt_bias":
            x = x[heads]
        case "A_log":
            x = -np.exp(x[heads].astype(np.float32))
    return x


def convert(writer: Any, config: dict[str, Any], weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    _describe(writer, config, has_mtp="mtp.fc.weight" in weights)
    mtp_layer = config["num_hidden_layers"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, mtp_layer + 1)
    for name, x in weights.items():
        if ".linear_attn." in name:
            x = _delta_net_tensor(config, name.partition(".linear_attn.")[2], x)
        elif x.ndim == 1:  # these norms multiply by one plus their weight, and llama.cpp's by the weight itself
            x = x.astype(np.float32) + 1
        if name in _MTP_TENSORS:
            yield f"blk.{mtp_layer}.nextn.{_MTP_TENSORS[name]}.weight", x
        else:
            name = name.replace("mtp.layers.0", f"model.layers.{mtp_layer}").replace(".language_model", "")
            yield str(names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))), x
