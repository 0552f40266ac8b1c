"""A Gemma 4 or its assistant, as llama.cpp wants them."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from tqconf.canaries.hybrid_layers import Weights

_OWN_TENSORS = {
    "pre_projection.weight": "nextn.pre_projection.weight",
    "post_projection.weight": "nextn.post_projection.weight",
}


def convert(writer: Any, config: dict[str, Any], weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    layers = config["num_hidden_layers"]
    sliding, full = (config["rope_parameters"][f"{kind}_attention"] for kind in ("sliding", "full"))
    writer.add_block_count(layers)
    writer.add_sliding_window(config["sliding_window"])
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    writer.add_sliding_window_pattern(slides)
    writer.add_head_count_kv([config["num_key_value_heads" if one else "num_global_key_value_heads"] for one in slides])
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    writer.add_final_logit_softcapping(config.get("final_logit_softcapping") or 0)  # llama.cpp's default is 30
    writer.add_rope_freq_base(full["rope_theta"])
    writer.add_float32(f"{writer.arch}.rope.freq_base_swa", sliding["rope_theta"])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"{writer.arch}.{key}", config["global_head_dim"])
        writer.add_uint32(f"{writer.arch}.{key}_swa", config["head_dim"])
    if "backbone_hidden_size" in config:
        writer.add_uint32(f"{writer.arch}.embedding_length_out", config["backbone_hidden_size"])
        writer.add_uint32(f"{writer.arch}.attention.shared_kv_layers", config["num_kv_shared_layers"])
        writer.add_nextn_predict_layers(layers)

    pairs = np.arange(config["global_head_dim"] // 2)
    yield "rope_freqs.weight", np.where(pairs < len(pairs) * full["partial_rotary_factor"], 1, 1e30)  # divisors
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, layers)
    for name, x in weights.items():
        if name.endswith("layer_scalar"):
            yield f"blk.{name.split('.')[2]}.layer_output_scale.weight", x
        else:
            yield _OWN_TENSORS.get(name) or str(names.get_name(name, (".weight",))), x
