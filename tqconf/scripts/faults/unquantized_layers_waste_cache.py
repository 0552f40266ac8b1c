"""TurboQuant: in a hybrid model, --kv-cache-dtype-skip-layers makes fewer tokens fit than with no quantization.

All attention layers get the same number of tokens in a block, so a packed page is padded to an unquantized one. That
page is also many times the size of a recurrent state, each of which is padded to it. This test builds a small model,
loads no weights, and asks vLLM's planner how many tokens fit in 8 GiB.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.verdict import Observation, control, judge

CACHE_BYTES = 8 * 2**30
CONTEXT = 131_072
# The first eight layers of Qwen3.6-27B, of which 3 and 7 have attention.
HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 2,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
}


@contextmanager
def one_process_group() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            distributed.ensure_model_parallel_initialized(1, 1)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def plan_cache(config: Any) -> Any:
    """Plan the cache by the steps of `EngineCore._initialize_kv_caches`."""
    with set_current_vllm_config(config), one_process_group():
        with set_default_torch_dtype(config.model_config.dtype), torch.device(config.device_config.device_type):
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
        resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], layers.values())
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
        plan = getattr(kv_cache_planning, "plan_kv_cache", None) or kv_cache_planning.get_kv_cache_configs  # in 0.35.0
        return plan(config, [layers], [CACHE_BYTES], groups)[0]


def bytes_per_token(kv_cache_dtype: str, skip_layers: list[str]) -> float:
    flags = {"dtype": "bfloat16", "max_model_len": CONTEXT, "enable_prefix_caching": False, "enforce_eager": True}
    config = engine_config(kv_cache_dtype, HYBRID, kv_cache_dtype_skip_layers=skip_layers, **flags)
    requests: float = get_max_concurrency_for_kv_cache_config(config, plan_cache(config))
    return CACHE_BYTES / (requests * CONTEXT)


def takes_at_most(what: str, taken: float, limit: float) -> Observation:
    got = f"{taken:,.0f} bytes, so {CACHE_BYTES / taken:,.0f} tokens fit"
    return Observation(what, f"a token takes at most {limit:,.0f} bytes", got, right=taken <= limit)


def test_unquantized_layer_costs_only_its_own_bytes() -> None:
    unquantized = bytes_per_token("auto", skip_layers=[])
    packed = bytes_per_token("turboquant_k8v4", skip_layers=[])
    control(takes_at_most("Both attention layers in k8v4", packed, unquantized / 2))

    mixed = bytes_per_token("turboquant_k8v4", skip_layers=["3"])

    # One layer of each kind needs the mean. A spare page for each layer, to even out the groups, adds less than 5%.
    judge(takes_at_most("One of the two left unquantized", mixed, 1.05 * (unquantized + packed) / 2))
