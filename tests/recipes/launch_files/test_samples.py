"""Each file of tests/launch/, as the reader and `tqconf doctor` take it."""

import codecs
from dataclasses import replace

import pytest

from tests.recipes.launch_files.files import SAMPLES
from tests.recipes.test_recipes import GPU
from tqconf.cli import main
from tqconf.deploy import machine_checks
from tqconf.recipes.recipe_files import read_launch
from tqconf.servers.engines.vllm_flags import graph_mode

G, H, P = "verify-graph-drops-context", "verify-trusts-host-lengths", "prefill-drops-cached-prefix"
LORBUS, QWEN, FULL = "Lorbus/Qwen3.6-27B-int4-AutoRound", "Qwen/Qwen3-8B", "FULL_AND_PIECEWISE"
VLLM = {  # format, model, cache, speculation, GPUs, graph mode, and which of the three faults it can reach
    "commented-line.sh": ("script", QWEN, "4bit_nc", "mtp", 1, FULL, {G, H, P}),
    "compose.yml": ("compose", "example/qwen3.6-27b-autoround-int4", "3bit_nc", "mtp", 2, FULL, {G, H, P}),
    "deployment.yaml": ("manifest", "example/Qwen3.6-27B-int4", "4bit_nc", "mtp", 1, "NONE", {H}),
    "docker-positional.sh": ("script", "Qwen/Qwen3.6-27B", "k8v4", None, 2, "PIECEWISE", {P}),
    "mtp-defaults.sh": ("script", "example/Qwen3.8-27B-W4A16-AutoRound", "4bit_nc", "mtp", 1, FULL, {G, H}),
    "secrets.sh": ("script", QWEN, "4bit_nc", None, 1, FULL, {P}),
    "server.log": ("log", "example/Qwen3.6-27B-int4", "4bit_nc", "mtp", 1, FULL, {G, H, P}),
    "spec-flags.sh": ("script", LORBUS, "4bit_nc", "mtp", 1, FULL, {G, H, P}),
    "unquoted-variable.sh": ("script", QWEN, "4bit_nc", None, 1, "NONE", {P}),
    "venv-script.sh": ("script", QWEN, "4bit_nc", None, 1, FULL, {P}),
    "with-config.sh": ("script", LORBUS, "4bit_nc", "mtp", 1, FULL, {G, H, P}),
    "with-workarounds.sh": ("script", LORBUS, "4bit_nc", "mtp", 1, "PIECEWISE", set()),
}
LLAMA = {  # the cache, and what a llama-server with the help below lacks
    "echo-first.sh": ("turbo3", None),
    "fork-flag.sh": ("vbr", "has no -ct or --cache-type"),
    "misspelt-type.sh": ("turbo4_0", "has no --cache-type-k turbo4_0: it offers f16, turbo3, turbo4"),
}
HELP = """\
-m,    --model FNAME
-c,    --ctx-size N
-ngl,  --gpu-layers N
-fa,   --flash-attn [on|off|auto]
-ctk,  --cache-type-k TYPE    allowed values: f16, turbo3, turbo4
-ctv,  --cache-type-v TYPE    allowed values: f16, turbo3, turbo4
"""
REFUSED = {
    "branching-script.sh": ["$WEIGHTS depends on the condition at line 6", "--tq-set=WEIGHTS=..."],
    "duplicate-key.yaml": ["line 3", "the key 'flags' is already at line 2"],
    "spec.yaml": ["names no model", "give the command that has --config"],
}


@pytest.fixture
def run_doctor(tmp_path, monkeypatch, capsys):
    """Run `tqconf doctor` on a sample, where two GPUs and both servers seem to be installed."""
    scripts = dict.fromkeys(["vllm", "docker", "sudo"], "exit 1") | {"llama-server": f"echo '{HELP}'"}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(machine_checks, "visible_gpus", lambda: [GPU, replace(GPU, index=2)])
    monkeypatch.setattr(machine_checks, "_check_gpus", lambda gpus: [])
    monkeypatch.setattr(machine_checks, "_what_triton_lacks", list)

    def run(name):
        status = main(["doctor", str(SAMPLES / name)])
        return status, "".join(capsys.readouterr())

    return run


def test_every_sample_has_an_answer():
    assert {path.name for path in SAMPLES.iterdir() if path.is_file()} == {*VLLM, *LLAMA, *REFUSED}


@pytest.mark.parametrize("name", VLLM)
def test_vllm_sample(name, run_doctor):
    *expected, faults = VLLM[name]

    launch = read_launch(str(SAMPLES / name))
    status, output = run_doctor(name)

    recipe, settings = launch.recipe, launch.recipe.settings
    found = [launch.format, recipe.model, settings.cache, settings.speculation, settings.gpus, graph_mode(recipe)]
    assert found == expected
    assert {fault for fault in (G, H, P) if fault in output} == faults
    assert f"run: tqconf check {SAMPLES / name}" in output
    assert "no mistake found" not in output
    assert "PLANT" not in output
    assert status == (1 if name == "deployment.yaml" else 0)  # which has HAMi's limit of 0m


def test_hami_limit_is_read_from_the_manifest(run_doctor):
    assert "CUDA_DEVICE_MEMORY_LIMIT_0 is '0m'" in run_doctor("deployment.yaml")[1]


@pytest.mark.parametrize("name", LLAMA)
def test_llama_sample(name, run_doctor):
    cache, problem = LLAMA[name]

    status, output = run_doctor(name)

    assert f"read as model.gguf, cache {cache}" in output
    assert (problem or "no mistake found") in output
    assert "does not ask for a quantized cache" not in output
    assert status == (1 if problem else 0)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_sample(name, run_doctor):
    status, output = run_doctor(name)

    assert (status, output.count("\n")) == (2, 4 if "--tq-set" in output else 1)
    assert [phrase for phrase in REFUSED[name] if phrase not in output] == []


@pytest.mark.parametrize("name", ["compose.yml", "deployment.yaml", "server.log", "with-workarounds.sh"])
def test_sample_that_windows_saved(name, tmp_path):
    text = (SAMPLES / name).read_text().replace("\n", "\r\n")
    (tmp_path / "marked").write_bytes(codecs.BOM_UTF8 + text.encode())
    (tmp_path / "wide").write_bytes(text.encode("utf-16"))

    recipes = [read_launch(str(path)).recipe for path in (tmp_path / "marked", tmp_path / "wide")]

    assert recipes == [read_launch(str(SAMPLES / name)).recipe] * 2
