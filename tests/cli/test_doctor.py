from dataclasses import replace

import pytest

from tests.servers.test_recipes import GPU, load
from tqconf.cli.doctor import check_recipe, check_torch


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("--kv-cache-dtype turboquant_4bit", "is no preset"),
        ("--kv-cache-dtype turboquant_k8v4 --enable-prefix-caching", "a block has about 2087 tokens"),
        ("--kv-cache-dtype turboquant_k8v4 -tp 2", "needs 2 GPUs"),
        ("--kv-cache-dtype turboquant_k8v4 --gpu-memory-utilization 97", "between 0 and 1"),
        ("", "does not ask for a quantized cache"),
        ("--kv-cache-dtype turboquant_k8v4", None),
    ],
)
def test_mistakes_are_seen_before_a_boot(tmp_path, flags, found):
    recipe = replace(load(tmp_path, f"vllm serve Qwen/Qwen3.6-27B {flags}"), launch=())

    assert [found in text for _, text in check_recipe(recipe, [GPU])] == ([True] if found else [])


@pytest.mark.parametrize(
    ("arch", "driver", "cuda", "built_for", "levels"),
    [
        (86, "580.1", "13.0", "sm_80 sm_90", ["ok"]),
        (121, "570.1", "13.0", "sm_120", ["ok", "problem"]),
        (120, "580.1", "12.6", "sm_86 sm_90", ["problem"]),
        (120, "580.1", "12.6", "sm_90 compute_90", ["warning"]),
        (120, "580.1", None, "", ["problem"]),
    ],
)
def test_torch_has_to_fit_the_card_and_the_driver(arch, driver, cuda, built_for, levels):
    assert [
        level for level, _ in check_torch(replace(GPU, arch=arch, driver=driver), cuda, built_for.split())
    ] == levels
