import sys
import sysconfig
from dataclasses import replace

import pynvml
import pytest

from tests import scripted_gpus
from tests.recipes.test_recipes import GPU, load
from tqconf.deploy.machine_checks import check_machine, check_torch
from tqconf.deploy.recipe_checks import check_recipe


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("--kv-cache-dtype turboquant_4bit", "none of the usual cache types"),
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
    ("flags", "unified", "levels"),
    [
        ("", False, []),
        ("--gpu-memory-utilization 0.95", False, ["warning"]),
        ("--no-enable-extensible-kv-cache", False, ["problem"]),
        ("--kv-cache-memory-bytes 1000000000", False, ["problem"]),
        ("--kv-cache-memory-bytes 1000000000 --gpu-memory-utilization 0.8", False, []),
        ("--enable-prefix-caching", False, ["warning"]),
        ("", True, ["warning"]),
        ("--gpu-memory-utilization 0.5", True, []),
    ],
)
def test_only_what_stops_the_server_is_a_problem_with_21_of_24_gib_free(tmp_path, flags, unified, levels):
    recipe = replace(load(tmp_path, f"vllm serve Qwen/Qwen3.6-27B --kv-cache-dtype turboquant_k8v4 {flags}"), launch=())
    gpu = replace(GPU, total_bytes=24 * 2**30, free_bytes=21 * 2**30, unified=unified)

    assert [level for level, _ in check_recipe(recipe, [gpu])] == levels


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


@pytest.mark.parametrize("statuses", [{"nvml_status": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, {"cuda_status": 804}])
def test_driver_mismatch_is_named(monkeypatch, statuses):
    scripted_gpus.install(monkeypatch, [scripted_gpus.RTX_3090], **statuses)
    monkeypatch.setitem(sys.modules, "torch", None)  # it takes seconds to import

    _, remarks = check_machine()

    assert [level for level, text in remarks if "driver mismatch" in text or "no GPU" in text] == ["problem"]


def test_what_triton_lacks_is_named(monkeypatch, tmp_path):
    scripted_gpus.install(monkeypatch, [scripted_gpus.RTX_3090], CC="no-such-cc", CPATH="", C_INCLUDE_PATH="")
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: str(tmp_path))

    problems = "\n".join(text for level, text in check_machine()[1] if level == "problem")

    assert "finds no no-such-cc" in problems
    assert "needs Python.h" in problems
