"""The examples of own cases on real vLLM with no GPU: each fails on a planted fault, and they run from an install."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT, Ran, outcomes, vllm_python
from tools.planting import EditedBuild, edits_of
from tqconf.spec.patches import Edit

pytestmark = pytest.mark.installing
EXAMPLES = ROOT / "examples" / "own_cases"
EMULATED = ("-m", "sm120", "--tq-device=cpu")
PLANTED = {
    "kernels": Edit(  # right only if a power of two of query heads share a key
        "v1/attention/ops/triton_turboquant_decode.py",
        "hid // KV_GROUP_SIZE",
        "hid // (KV_GROUP_SIZE & -KV_GROUP_SIZE)",
    ),
    "engine": Edit("v1/attention/backends/turboquant_attn.py", "- later_tokens)", "- later_tokens - 1)"),
    "e2e": Edit("v1/worker/gpu/block_table.py", "local_positions = positions\n", "local_positions = positions % 512\n"),
}


@pytest.mark.parametrize("layer", PLANTED)
def test_example_fails_on_a_planted_fault(layer):
    build = EditedBuild("vllm", [*edits_of(), PLANTED[layer]], vllm_python("0.35.0"))

    report = build.run(*EMULATED, "-x", str(EXAMPLES / layer))

    assert report["verdict"] == "fail"


def test_examples_pass_on_the_patched_build():
    report = EditedBuild("vllm", edits_of(), vllm_python("0.35.0")).run(*EMULATED, str(EXAMPLES))

    assert (report["verdict"], outcomes(report), len(report["results"])) == ("pass", {"passed"}, 5)


@pytest.mark.parametrize("source", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_examples_pass_outside_the_checkout(tmp_path, source):
    """The installed copy comes first on the path, and pytest finds the plugin by its entry point."""
    install = [ROOT / ".venvs/uv/bin/uv", "pip", "install", "--python", ROOT / ".venv", "--no-deps", "--target"]
    subprocess.run([*install, tmp_path / "site", source], check=True)
    shutil.copytree(EXAMPLES, tmp_path / "fork" / "ours")
    search_path = {"PYTHONPATH": str(tmp_path / "site")}

    for program in (["pytest"], ["tqconf", "run"]):
        command = [ROOT / ".venv/bin/python", "-m", *program]
        ran = Ran(tmp_path / "fork", "ours", "--tq-subject=reference", "-v", command=command, **search_path)

        assert (ran.status, outcomes(ran.report)) == (0, {"passed"}), ran.output
        assert os.fspath(ROOT / "tqconf") not in ran.output
