"""A maintainer's, a vendor's and a reporter's day, with real vLLM and no GPU."""

import os
import subprocess
import sys

import pytest

from tests.support import tqconf, vllm_python
from tqconf.spec.catalog import faults


@pytest.fixture(scope="module")
def python():
    return vllm_python("0.35.0")


def test_every_faults_case_exists(python):
    cases = {f"suites/{fault.case}" for fault in faults().values() if fault.case}

    done = tqconf("run", "--collect-only", "-q", *cases, python=python)

    assert done.returncode in (0, 5), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["repro", "odd-head-sizes"], 2, "did you mean odd-head-size?"),
        (["repro", "mla-refused"], 2, "only a log shows it"),
        (["repro", "odd-head-size", "--launch-file", "no/such.sh"], 2, "there is no file or recipe"),
        (["matrix", "no/such/build"], 2, "no version, wheel or virtual environment"),
        (["isolate", "no-such-recipe"], 2, ", sm120-qwen3.6-27b-k8v4, "),
        (["doctor"], 1, "HAMi's CUDA_DEVICE_MEMORY_LIMIT_0 is '0m'"),
        (["canary", "/dev/null/x"], 2, "Not a directory"),
    ],
)
def test_trouble_is_named(arguments, status, said):
    done = tqconf(*arguments, env=os.environ | {"CUDA_DEVICE_MEMORY_LIMIT_0": "0m"})

    assert (done.returncode, said in done.stdout + done.stderr, "Traceback" in done.stderr) == (status, True, False)


def test_canary_does_not_overwrite_a_model(tmp_path):
    (tmp_path / "config.json").write_text("mine")

    assert tqconf("canary", tmp_path).returncode == 2
    assert (tmp_path / "config.json").read_text() == "mine"


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tqconf", "--help"], capture_output=True, text=True
    )

    assert "isolate" in done.stdout
    assert not any(f" {name}\n" in done.stderr for name in ("torch", "pytest", "numpy"))
