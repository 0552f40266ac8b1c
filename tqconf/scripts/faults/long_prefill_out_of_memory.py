"""TurboQuant: a chunk far into a long prompt takes memory that vLLM did not see when it sized the KV cache.

vLLM measures steps without context, and gives the rest to the cache. A later chunk makes full-length 16-bit copies of
the cached keys and values. This test measures one layer with the heads of Qwen3.6-27B, and needs about 5 GiB. It makes
the start-up steps itself, and so cannot see a fix that adds a step with a long context to the worker's warm-up.
"""

import gc
from collections.abc import Callable

import torch

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.verdict import Observation, control, judge

CONTEXT = 262_144
CHUNK = 4096
GIB = 2**30
# What is left at --gpu-memory-utilization 0.97 of 24 GiB, and the MLP's three activations, which are free meanwhile.
SPARE_BYTES = 0.03 * 24 * GIB + 3 * 17_408 * 2 * CHUNK


def peak_bytes(step: Callable[[], torch.Tensor]) -> int:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step().cpu()  # waits for the GPU, which reports a kernel's error only then
    return torch.cuda.max_memory_allocated()


def test_last_chunk_of_a_long_prompt_fits_the_memory_that_is_left() -> None:
    heads = {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
    flags = {"dtype": "bfloat16", "max_model_len": CONTEXT, "max_num_batched_tokens": CHUNK, "max_num_seqs": 1}
    layer = OneLayer(engine_config("turboquant_4bit_nc", heads, **flags))
    profile_run = peak_bytes(lambda: layer.forward(None, CHUNK))
    counted = max(profile_run, peak_bytes(lambda: layer.step(range(CHUNK))))

    def fits(cached: int) -> Observation:
        """The context is left as zeros, since only its length bears on memory."""
        more = peak_bytes(lambda: layer.step(range(cached, cached + CHUNK))) - counted
        expected = f"at most {SPARE_BYTES / GIB:.2f} GiB more than the steps at start-up"
        what = f"{CHUNK:,} tokens after {cached:,} cached ones"
        return Observation(what, expected, f"{max(more, 0) / GIB:.2f} GiB more", right=more <= SPARE_BYTES)

    control(fits(cached=CHUNK))
    judge(fits(cached=CONTEXT - CHUNK))
