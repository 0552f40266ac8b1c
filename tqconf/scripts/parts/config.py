"""vLLM's own config for a model that has neither weights nor a tokenizer."""

import json
import tempfile
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from tqconf.scripts.parts.gpu import require_gpu


def engine_config(kv_cache_dtype: str, model: dict[str, Any] | None = None, **flags: Any) -> Any:
    """Return the config that these flags give. The model is a small Qwen3, with the changes in `model`."""
    require_gpu()
    qwen3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "max_position_embeddings": 262144}
    sizes = {"num_hidden_layers": 8, "hidden_size": 1536, "intermediate_size": 256, "vocab_size": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    flags = {"dtype": "float16", "max_model_len": 512, "max_num_seqs": 4, "skip_tokenizer_init": True} | flags
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(qwen3 | sizes | heads | (model or {})))
        return EngineArgs(model=folder, kv_cache_dtype=kv_cache_dtype, **flags).create_engine_config()
