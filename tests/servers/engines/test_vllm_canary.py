"""Which kernels vLLM's canary is left to run, and what is listed as untested."""

from dataclasses import replace

import pytest

from tests.listing import planned_report
from tests.recipes.test_recipes import GPU, load
from tests.scripted_gpus import H100
from tqconf.e2e.built_in import canary_server
from tqconf.servers.engines import vllm
from tqconf.servers.launcher import Launcher

QWEN = "vllm serve Qwen/Qwen3.6-27B --kv-cache-dtype turboquant_k8v4"
FLASHINFER = "FlashInfer's Gated DeltaNet prefill"


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Make it seem that FlashInfer is installed with what it compiles with. Return the folder that has all that."""
    (tmp_path / "bin").mkdir()
    for name in ("bin/nvcc", "bin/ninja", "flashinfer.py"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(vllm, "find_spec", lambda name: name == "vllm" or (tmp_path / f"{name}.py").exists())
    monkeypatch.setattr(vllm, "cached_canary", lambda canary: tmp_path)
    return tmp_path


def backend_and_untested(recipe, arch):
    gpu = replace(GPU, arch=arch)
    words = Launcher(gpu).command(recipe, 1).words
    backend = words[words.index(vllm.GDN_PREFILL) + 1] if vllm.GDN_PREFILL in words else None
    return backend, FLASHINFER in recipe.engine.on_gpu(recipe, gpu).untested


@pytest.mark.parametrize("arch", [86, 90, 120, 121])
def test_vllm_chooses_the_prefill_kernel_as_it_does_for_the_real_model(toolkit, arch):
    for recipe in (load(toolkit, QWEN, on_canary=True), canary_server("hybrid", "k8v4", 2400).recipe):
        assert backend_and_untested(recipe, arch) == (None, False)


@pytest.mark.parametrize("missing", ["bin/nvcc", "bin/ninja", "flashinfer.py"])
def test_hopper_gets_triton_where_flashinfer_cannot_compile_and_that_is_listed(toolkit, missing):
    (toolkit / missing).unlink()

    for recipe in (load(toolkit, QWEN, on_canary=True), canary_server("hybrid", "k8v4", 2400).recipe):
        assert backend_and_untested(recipe, 90) == ("triton", True)
        assert backend_and_untested(recipe, 120) == (None, False)
    assert backend_and_untested(load(toolkit, QWEN), 90) == (None, False), "a real model is served as it is"


def test_gemmas_control_gets_triton_only_where_flash_attention_4_cannot_compile(toolkit):
    spec = canary_server("gemma4", "4bit_nc", 2400)

    def backends():
        recipes = [vllm.VLLM.on_gpu(one.recipe, replace(GPU, arch=90)) for one in (spec, spec.control)]
        return [recipe.flags.value("--attention-backend") for recipe in recipes]

    assert backends() == [None, "TRITON_ATTN"]
    for name in ("cutlass.py", "quack.py"):
        (toolkit / name).touch()
    assert backends() == [None, None]


@pytest.mark.parametrize(
    ("flags", "backend"),
    [("--gdn-prefill-backend flashinfer", "flashinfer"), ("--additional-config.gdn_prefill_backend=cutedsl", None)],
)
def test_recipes_own_choice_always_stands(toolkit, flags, backend):
    (toolkit / "flashinfer.py").unlink()

    assert backend_and_untested(load(toolkit, f"{QWEN} {flags}", on_canary=True), 90) == (backend, False)


def test_built_in_gates_report_lists_what_was_overridden(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    report = planned_report(tmp_path, "vllm-on-a-gpu", "suites/e2e/test_sampling.py", gpu=H100)

    assert report["scope"]["untested"] == [FLASHINFER]


def test_each_setting_that_the_canary_gets_from_us_is_listed(tmp_path):
    drafter = """-sc '{"method": "mtp", "model": "mine/head"}'"""
    settled = "--max-model-len 8k --max-num-seqs 2 --language-model-only"

    assert load(tmp_path, f"{QWEN} {settled}", on_canary=True).untested == ()
    assert set(load(tmp_path, f"{QWEN} {drafter} --device-ids 1", on_canary=True).untested) == {
        "--device-ids",
        "any vision encoder",
        "the recipe's own draft model",
        "more than 16,384 tokens of context",
        "more than 4 requests at once",
    }
