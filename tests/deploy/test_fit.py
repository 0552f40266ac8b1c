"""The arithmetic of a deployment's fit. tests/long/test_check.py has it on vLLM's real planner."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from tqconf.deploy.fit import Fit
from tqconf.machine.gpus import GIB
from tqconf.recipes.checkpoint import weights_in, weights_of_gguf
from tqconf.spec.deployment import Deployment, EffectiveSettings, MemorySettings, WeightBytes
from tqconf.spec.planning import PlannedSizes

TOKEN = 16 * 1024
MEMORY = MemorySettings(0.92, 0, 0, False, 0, 0, False, (), 0, attention_layers=16, mlp_bytes=GIB // 4)
SETTINGS = EffectiveSettings(
    24, 4, 256, "bfloat16", True, (), 1, None, 0, "NONE", 0, 32, True, True, True, 4, 32768, 2048, (), MEMORY
)
PLANNED = PlannedSizes(2048 * TOKEN, {n: n * TOKEN for n in range(4096, 262145, 4096)}, TOKEN, 0, 24 * 10**9, 10**9, 0)
DEPLOYMENT = Deployment("given", "4bit_nc", (), "{}", True, 4, 24 * GIB, WeightBytes(17 * GIB, GIB, GIB // 2))


def fit(deployment=DEPLOYMENT, settings=SETTINGS, **memory):
    return Fit(deployment, replace(settings, memory=replace(MEMORY, **memory)), PLANNED)


@pytest.mark.parametrize("memory", [{}, {"is_extensible": True, "share": 0.95}, {"pinned_bytes": 2 * GIB}])
def test_longest_safe_context_fits_even_if_the_estimate_is_off(memory):
    found = fit(**memory)

    context = found.safe_limits().context

    least_cache = found.cache(context) - found.cache_error
    assert context * TOKEN < least_cache <= (context + 4096) * TOKEN + PLANNED.block_bytes
    assert found.spare(context) >= 0


def test_only_the_parts_of_a_checkpoint_that_are_loaded_count():
    assert fit().weights == 17 * GIB
    assert fit(has_encoders=True).weights == 18 * GIB
    assert fit(settings=replace(SETTINGS, speculation="mtp", gpus=2)).weights == 8.75 * GIB


def test_weights_that_are_only_counted_are_labelled_and_trusted_less():
    counted = fit(replace(DEPLOYMENT, weights=None))

    assert "(estimated for 4 bits)" in counted.describe()
    assert counted.weights_error / counted.weights > fit().weights_error / fit().weights


def test_model_that_is_larger_than_the_gpu_has_no_safe_context():
    too_large = fit(replace(DEPLOYMENT, gpu_bytes=16 * GIB))

    assert (too_large.safe_limits().context, too_large.tokens()) == (0, 0)
    assert "GiB are missing" in too_large.describe()


def test_smaller_cache_makes_room_for_a_long_prompts_unplanned_memory():
    crowded = fit(share=0.98)

    limits = crowded.safe_limits(unplanned_per_token=8192)

    assert limits.memory_percent < 98
    assert crowded._longest_context(8192) < limits.context < crowded.safe_limits().context


def test_hybrid_with_fewer_blocks_than_requests_gets_a_lower_limit():
    assert fit().safe_limits().requests == 0
    assert 0 < fit(settings=replace(SETTINGS, max_requests=256)).safe_limits().requests < 256


def test_weights_are_summed_by_part_and_only_if_every_file_is_there(tmp_path):
    files = {
        "a.safetensors": {"model.layers.0.w": np.zeros((4, 8), np.int32), "mtp.fc": np.zeros(3, np.float16)},
        "b.safetensors": {"model.visual.blocks.0.w": np.zeros(5, np.float16)},
    }
    index = {name: file for file, tensors in files.items() for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    save_file(files["a.safetensors"], tmp_path / "a.safetensors")
    assert weights_in(tmp_path) is None

    save_file(files["b.safetensors"], tmp_path / "b.safetensors")

    assert weights_in(tmp_path) == WeightBytes(language_model=128, encoders=10, drafter=6)


def test_all_parts_of_a_gguf_count(tmp_path):
    for name in ("m[q4]-00001-of-00002.gguf", "m[q4]-00002-of-00002.gguf", "other.gguf"):
        (tmp_path / name).write_bytes(bytes(10))

    assert weights_of_gguf(tmp_path / "m[q4]-00001-of-00002.gguf").language_model == 20
