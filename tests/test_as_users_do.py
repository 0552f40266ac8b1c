"""A safe `tqconf check`, and a script of `tqconf repro`, on real vLLM with an emulated GPU."""

import json
import os
import subprocess

import pytest

from tests.support import ROOT, tqconf, vllm_python
from tools.planting import EditedBuild, edits_of

HYBRID = "vllm serve a/Qwen3.8-27B-W4A16 --max-model-len 32768 --max-num-seqs 1 --kv-cache-dtype turboquant_"


def check(folder, command):
    (folder / "run.sh").write_text(f"{command}\n")
    options = ["-m", "sm86", "--tq-device=cpu", "--tq-report=report"]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = tqconf("check", "run.sh", "--", *options, python=vllm_python("0.35.0"), cwd=folder, env=variables)
    return done, json.loads((folder / "report" / "report.json").read_text())


def test_plain_deployment_is_safe(tmp_path):
    done, report = check(tmp_path, f"{HYBRID}4bit_nc")

    assert (done.returncode, report["verdict"], done.stdout.split()[0]) == (0, "pass", "SAFE:"), done.stdout
    assert "prefill-drops-cached-prefix" in report["deployment"]["faults_not_reached"]
    assert [result["outcome"] for result in report["results"] if "aspect=tokens" in result["id"]] == ["passed"]


@pytest.mark.parametrize(("edits", "status"), [((), 1), (edits_of(), 0)], ids=["stock", "patched"])
def test_repro_script_fails_until_its_fault_is_fixed(tmp_path, edits, status):
    python = vllm_python("0.35.0")
    assert tqconf("repro", "prefill-drops-cached-prefix", "--script", tmp_path / "test_fault.py").returncode == 0
    if edits:
        EditedBuild("vllm", edits, python).write(tmp_path / "build")

    variables = os.environ | {"PYTHONPATH": f"{ROOT}:{tmp_path / 'build'}", "HF_HUB_OFFLINE": "1", "VLLM_PLUGINS": ""}
    command = [python, "-m", "tests.scripts.emulated", "test_fault.py"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    assert f"exit code {status}: test_fault.py" in done.stdout, done.stdout + done.stderr
