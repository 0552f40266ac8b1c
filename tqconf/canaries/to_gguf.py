"""Convert the Hugging Face config and weights of a Llama or a Qwen3.5 to what llama.cpp wants."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tqconf.spec.models import text_config

Config = dict[str, Any]
Tensors = Iterator[tuple[str, np.ndarray]]

_MTP_TENSORS = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}


def _head_dim(config: Config) -> int:
    return int(config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]))


def _describe_llama(writer: Any, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_rope_freq_base(config["rope_theta"])


def _llama_tensors(config: Config, weights: Mapping[str, np.ndarray]) -> Tensors:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, x in weights.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring rows together, not a head's halves
            x = x.reshape(-1, 2, _head_dim(config) // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        yield str(names.get_name(name, (".weight",))), x


def _describe_qwen35(writer: Any, config: Config, *, has_mtp: bool) -> None:
    """Write the settings. llama.cpp counts the MTP head as one more layer."""
    rope = config["rope_parameters"]
    mtp_layers = config["mtp_num_hidden_layers"] if has_mtp else 0
    writer.add_block_count(config["num_hidden_layers"] + mtp_layers)
    if has_mtp:
        writer.add_nextn_predict_layers(mtp_layers)
    writer.add_rope_dimension_count(int(_head_dim(config) * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _delta_net_tensor(config: Config, name: str, x: np.ndarray) -> np.ndarray:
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


def _qwen35_tensors(config: Config, weights: Mapping[str, np.ndarray]) -> Tensors:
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


@contextmanager
def gguf_writer(path: Path, config: Config, weights: Mapping[str, np.ndarray]) -> Iterator[Any]:
    """Write the model to `path`. Before that, yield the writer, for the caller to add a vocabulary."""
    text = text_config(config)
    if config["model_type"] == "llama":
        writer = gguf.GGUFWriter(path, "llama")
        _describe_llama(writer, text)
        tensors = _llama_tensors(text, weights)
    else:
        writer = gguf.GGUFWriter(path, "qwen35")
        _describe_qwen35(writer, text, has_mtp="mtp.fc.weight" in weights)
        tensors = _qwen35_tensors(text, weights)
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    writer.add_key_length(_head_dim(text))
    writer.add_value_length(_head_dim(text))
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])
    yield writer

    for name, x in tensors:
        writer.add_tensor(name, np.ascontiguousarray(x, np.float32 if x.ndim == 1 else None))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
