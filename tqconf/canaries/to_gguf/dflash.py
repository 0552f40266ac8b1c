"""A DFlash drafter, in both of the formats that llama.cpp's forks have for it."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from tqconf.canaries.hybrid_layers import Weights

DFLASH, DFLASH_DRAFT = "dflash", "dflash-draft"  # Atomic's fork reads the first; buun's and BeeLlama the second
_OWN_TENSORS = {
    DFLASH: {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"},
    DFLASH_DRAFT: {"fc.weight": "dflash_fc.weight", "hidden_norm.weight": "dflash_hidden_norm.weight"},
}


def _describe(writer: Any, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_rope_freq_base(config["rope_theta"])
    mask, layers = (config["dflash_config"][key] for key in ("mask_token_id", "target_layer_ids"))
    if writer.arch == DFLASH:
        writer.add_uint32(f"{DFLASH}.block_size", config["block_size"])
        writer.add_array(f"{DFLASH}.target_layers", [layer + 1 for layer in layers])  # it reads a layer's input
        writer.add_mask_token_id(mask)
    else:
        prefix = f"{DFLASH_DRAFT}.dflash"
        writer.add_uint32(f"{prefix}.block_size", config["block_size"])
        writer.add_array(f"{prefix}.target_layer_ids", layers)
        writer.add_uint32(f"{prefix}.mask_token_id", mask)
        writer.add_uint32(f"{prefix}.n_target_features", len(layers) * config["hidden_size"])


def convert(writer: Any, config: dict[str, Any], weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    _describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, x in weights.items():
        renamed = str(names.get_name(f"model.{name}", (".weight",)))
        if writer.arch == DFLASH_DRAFT:
            renamed = renamed.replace("ffn_norm", "post_attention_norm")
        yield _OWN_TENSORS[writer.arch].get(name, renamed), x
