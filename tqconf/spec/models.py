"""The model shapes of `fixtures/models.yaml`, as Hugging Face configs."""

import copy
import re
from itertools import cycle, islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tqconf.spec.catalog import load_fixture

_STANDS_FOR = {"dense": "qwen3-8b", "hybrid": "qwen3.6-27b"}
_LAYER_TYPES = {
    "full_attention": "full",
    "sliding_attention": "sliding",
    "linear_attention": "recurrent",
    "*": "full",
    "M": "recurrent",
}
# Words of a checkpoint's name that tell how it was quantized, stored or tuned.
_SAME_SHAPE = (
    r"(int|fp|nvfp|mxfp|bf|f|g|gs|i?q)\d+|w\d+a\d+|\d+bit|\d{1,5}|of|[kmsl]|x+[sl]|nl|ud|gguf|awq|gptq|auto-?round|bnb"
    r"|marlin|quantized|dynamic|mixed|unsloth|qat|mtp|text|instruct|it|base|chat|thinking|abliterated|uncensored|heretic"
)


class Heads(NamedTuple):
    query: int
    kv: int
    head_dim: int


def model_named_in(name: str) -> str | None:
    """Return the entry of the table that a repository's or a file's name stands for.

    Any word that might mean another shape, as in Qwen3-8B-pruned, makes it a model that the table does not know.
    """
    in_hub_cache = re.search(r"models--[^/]+?--([^/]+)", name)
    last = in_hub_cache[1] if in_hub_cache else PurePosixPath(name).name
    for entry, config in load_fixture("models").items():
        pattern = config.get("published", {}).get("name")
        if pattern and re.fullmatch(rf"((qwen|google)_)?(?:{pattern})([-_.:]({_SAME_SHAPE}))*", last[:200].lower()):
            return str(entry)
    return None


def published_config(name: str) -> dict[str, Any] | None:
    """Return a model's config at its real depth and width, if the table has those."""
    if not (published := load_fixture("models")[name].get("published")):
        return None
    config = model_config(name, published["layers"])
    text_config(config).update(published["sizes"])
    if "vision" in published:
        config["vision_config"] = published["vision"] | {"out_hidden_size": published["sizes"]["hidden_size"]}
    return config


def model_config(name: str, depth: int | None = None) -> dict[str, Any]:
    """Return a model's config. With a `depth`, its pattern of layers repeats until there are that many."""
    config: dict[str, Any] = copy.deepcopy(load_fixture("models")[name])
    config.pop("published", None)
    if depth:
        text = text_config(config)
        text["num_hidden_layers"] = depth
        if "layer_types" in text:
            text["layer_types"] = list(islice(cycle(text["layer_types"]), depth))
    return config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    text: dict[str, Any] = config.get("text_config", config)
    return text


def small_model(kind: str, query_heads: int, kv_heads: int, head_dim: int, context: int) -> dict[str, Any]:
    """Return the config of a dense or hybrid model with these attention heads, and positions for this context."""
    config = model_config(_STANDS_FOR[kind])
    text = text_config(config)
    text.update(num_attention_heads=query_heads, num_key_value_heads=kv_heads, head_dim=head_dim)
    text["max_position_embeddings"] = max(text["max_position_embeddings"], context)
    return config


def layer_types(name: str, depth: int | None = None) -> dict[int, str]:
    """Return "full", "sliding" or "recurrent" for each layer that has a cache, by its index."""
    text = text_config(model_config(name, depth))
    spelled = text.get("layer_types") or text.get("hybrid_override_pattern") or "*" * text["num_hidden_layers"]
    return {index: _LAYER_TYPES[spelling] for index, spelling in enumerate(spelled) if spelling != "-"}


def attention_heads(name: str) -> Heads:
    """Return the heads of the model's full-attention layers."""
    text = text_config(model_config(name))
    kv_heads = text.get("num_global_key_value_heads", text["num_key_value_heads"])
    return Heads(text["num_attention_heads"], kv_heads, text.get("global_head_dim", text["head_dim"]))
