"""A maintainer's, a vendor's and a reporter's day, with real vLLM and no GPU."""

import difflib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Ran, tqconf, vllm_python
from tests.vllm_edits import BACKEND, VERIFY_FROM_DEVICE_LENGTHS
from tools.planting import Edit, EditedBuild
from tqconf.spec.catalog import faults

CASES = ["--tq-device=cpu", "-k", "(change_nothing and 4) or (one_request and 19) or (scoring_option and soft_cap)"]
PLANTED = Edit(
    "v1/attention/ops/triton_turboquant_store.py", "(val_max - val_min) / 15.0", "(val_max - val_min) / 14.0", True
)


@pytest.fixture(scope="module")
def python():
    return vllm_python("0.35.0")


def test_baseline_passes_stock_fails_a_planted_fault_and_lists_a_fix(python, tmp_path):
    def run(name, *arguments, edits=()):
        (folder := tmp_path / name).mkdir()
        EditedBuild("vllm", edits, python).write(folder)
        return Ran(folder, *CASES, *arguments, command=[python, "-m", "tqconf", "run"])

    stock, expectations = run("stock"), tmp_path / "expectations.toml"
    assert (stock.status, tqconf("baseline", stock.folder, "-o", expectations).returncode) == (1, 0)

    again = run("again", f"--tq-baseline={expectations}", "-x", "--junitxml=junit.xml")
    assert again.status == 0, again.output
    assert 'failures="0"' in (tmp_path / "again" / "junit.xml").read_text()

    fixed = run("fixed", "--tq-baseline", str(expectations), edits=[VERIFY_FROM_DEVICE_LENGTHS])
    assert fixed.status == 0, fixed.output
    assert "FIXED  verify-trusts-host-lengths" in fixed.output

    planted = run("planted", f"--tq-baseline={stock.folder}", edits=[PLANTED])
    assert planted.status == 1
    assert "new failure" in planted.output
    assert "softcap-alibi-ignored" not in planted.output


def test_matrix_shows_red_before_and_green_after_and_runs_nothing_twice(python, tmp_path):
    package = EditedBuild("vllm", python=python).package()
    lines = [
        text.splitlines(True)
        for text in ((package / BACKEND).read_text(), VERIFY_FROM_DEVICE_LENGTHS.applied_to(package))
    ]
    (tmp_path / "fix.diff").write_text("".join(difflib.unified_diff(*lines, f"a/vllm/{BACKEND}", f"b/vllm/{BACKEND}")))
    arguments = ["matrix", Path(python).parents[1], "--patch", tmp_path / "fix.diff", "-o", tmp_path]
    arguments += ["--", "--tq-device=cpu", f"suites/{faults()['verify-trusts-host-lengths'].case}"]

    first, second = tqconf(*arguments), tqconf(*arguments)

    assert first.returncode == 0, first.stderr
    assert "| `verify-trusts-host-lengths` | X | . |\n| verdict | fail | pass |" in first.stdout
    assert (second.stdout, "test session starts" in second.stderr) == (first.stdout, False)
    assert (package / BACKEND).read_text() == "".join(lines[0])


def test_repro_prints_a_bug_report_and_emulates_an_absent_card(python):
    done = tqconf("repro", "ampere-key-clip", python=python)

    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("### Your current environment")
    assert all(text in done.stdout for text in ("Describe the bug", "version: 0.35.0", "-m sm86", "was emulated"))


def test_every_faults_case_exists(python):
    cases = {f"suites/{fault.case}" for fault in faults().values() if fault.case}

    done = tqconf("run", "--collect-only", "-q", *cases, python=python)

    assert done.returncode in (0, 5), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["repro", "odd-head-sizes"], 2, "did you mean odd-head-size?"),
        (["repro", "mla-refused"], 2, "only a log shows it"),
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
