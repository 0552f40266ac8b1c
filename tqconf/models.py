"""The model shapes of `fixtures/models.yaml`, as Hugging Face configs."""

import copy
from typing import Any

from tqconf.catalog import load_fixture

_STANDS_FOR = {"dense": "qwen3-8b", "hybrid": "qwen3.6-27b"}
_LAYER_TYPES = {
    "full_attention": "full",
    "sliding_attention": "sliding",
    "linear_attention": "recurrent",
    "*": "full",
    "M": "recurrent",
}


def model_config(name: str) -> dict[str, Any]:
    config: dict[str, Any] = copy.deepcopy(load_fixture("models")[name])
    return config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    text: dict[str, Any] = config.get("text_config", config)
    return text


def small_model(kind: str, query_heads: int, kv_heads: int, head_size: int) -> dict[str, Any]:
    """A dense or hybrid model with these attention heads."""
    config = model_config(_STANDS_FOR[kind])
    text_config(config).update(num_attention_heads=query_heads, num_key_value_heads=kv_heads, head_dim=head_size)
    return config


def layer_types(name: str) -> dict[int, str]:
    """One of "full", "sliding" and "recurrent", for each layer that has a cache."""
    text = text_config(model_config(name))
    spelled = text.get("layer_types") or text.get("hybrid_override_pattern") or "*" * text["num_hidden_layers"]
    return {index: _LAYER_TYPES[spelling] for index, spelling in enumerate(spelled) if spelling != "-"}


def attention_heads(name: str) -> tuple[int, int, int]:
    """Query heads, KV heads and head size of the model's full-attention layers."""
    text = text_config(model_config(name))
    kv_heads = text.get("num_global_key_value_heads", text["num_key_value_heads"])
    return text["num_attention_heads"], kv_heads, text.get("global_head_dim", text["head_dim"])
