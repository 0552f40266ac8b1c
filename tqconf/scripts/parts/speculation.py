"""vLLM's config for speculative decoding."""

from typing import Any

from tqconf.scripts.parts.config import engine_config


def speculating_config(kv_cache_dtype: str) -> Any:
    """Return a config with three draft tokens, so that a verify step has four."""
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    return engine_config(kv_cache_dtype, speculative_config=drafter)
