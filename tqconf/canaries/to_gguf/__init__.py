"""Convert a Hugging Face config and its weights to GGUF.

Each architecture's `convert` adds its settings to the writer, and yields its tensors under llama.cpp's names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tqconf.canaries.hybrid_layers import Weights
from tqconf.canaries.to_gguf import dflash, gemma4, llama, nemotron_h, qwen35
from tqconf.spec.models import text_config

_CONVERTERS = {
    "llama": llama.convert,
    "qwen35": qwen35.convert,
    "gemma4": gemma4.convert,
    "gemma4-assistant": gemma4.convert,
    "nemotron_h": nemotron_h.convert,
    dflash.DFLASH: dflash.convert,
    dflash.DFLASH_DRAFT: dflash.convert,
}


@contextmanager
def gguf_writer(path: Path, architecture: str, config: dict[str, Any], weights: Weights) -> Iterator[Any]:
    """Write the model to `path`. Before that, yield the writer, for the caller to add a vocabulary."""
    config = {"head_dim": _usual_head_dim(text_config(config))} | config | text_config(config)
    writer = gguf.GGUFWriter(path, architecture)
    for name, x in _CONVERTERS[architecture](writer, config, weights):
        writer.add_tensor(name, np.ascontiguousarray(x, np.float32 if x.ndim == 1 else None))
    usual = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
    }
    for key, value in usual.items():
        if f"{architecture}.{key}" not in writer.kv_data[0]:  # an architecture's own setting wins
            writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    yield writer

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _usual_head_dim(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])
