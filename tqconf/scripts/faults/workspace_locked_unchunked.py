"""TurboQuant: with chunked prefill off, a long prompt that starts with a cached prefix hits the locked workspace.

The metadata builder reserves the scratch for dequantizing a context only if chunked prefill is on. But a prefix-cache
hit with more than 128 new tokens takes the same path. Decode's scratch hides this for short prefixes, so this test
keeps it small with max_num_seqs=1. It locks the workspace itself, and so cannot see a fix in the model runner.
"""

from vllm.v1.worker import workspace

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.verdict import Observation, control, judge


def start(chunked_prefill: bool) -> OneLayer:
    config = engine_config(
        "turboquant_4bit_nc",
        enable_chunked_prefill=chunked_prefill,
        enable_prefix_caching=True,
        max_num_batched_tokens=512,
        max_num_seqs=1,
    )
    return OneLayer(config)


def serves_a_prefix_hit(what: str, layer: OneLayer) -> Observation:
    expected = "130 new tokens after 128 cached ones are served"
    layer.step(range(128))  # like the runner, warm up with a prompt and a decode, and then lock
    layer.step(range(128, 129))
    workspace.lock_workspace()
    try:
        layer.step(range(128, 258)).cpu()
    except AssertionError as error:
        if "Workspace is locked" not in str(error):
            raise
        return Observation(what, expected, repr(error), right=False)
    finally:
        workspace.unlock_workspace()
    return Observation(what, expected, "they are served", right=True)


def test_prefix_cache_hit_without_chunked_prefill() -> None:
    control(serves_a_prefix_hit("With chunked prefill", start(chunked_prefill=True)))

    layer = unless_refused(lambda: start(chunked_prefill=False))

    if layer is not None and not layer.config.cache_config.enable_prefix_caching:
        print("vLLM turned prefix caching off, so no prompt starts with a cached prefix: ok")
    elif layer is not None:
        judge(serves_a_prefix_hit("With --no-enable-chunked-prefill", layer))
