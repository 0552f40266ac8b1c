"""The slower half of tests/released: baselines of vLLM, and canaries, which are too large to keep in the repository."""

import subprocess
import sys

import pytest

from tests import llama
from tests.installing import output
from tests.released.files import ARGUMENTS, RELEASES, assert_each_baseline_excuses
from tests.support import ROOT, Ran, outcomes, unavailable, vllm_python

pytestmark = pytest.mark.workflows

CASES = [
    "suites/e2e/test_active.py",
    "suites/e2e/test_canary.py::test_copies",
    "suites/e2e/test_state.py::test_state_through_decode_and_verify_steps",
]


def test_baselines_of_vllm_still_excuse_its_faults(tmp_path):
    ran = Ran(tmp_path, *ARGUMENTS["vllm"], command=[vllm_python("0.35.0"), "-m", "tqconf", "run"])

    assert_each_baseline_excuses("vllm", ran)


def checkout(release, folder):
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        unavailable(f"this clone lacks the commit {release}: run `git fetch --unshallow`")
    folder.mkdir()
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize(("release", "kind"), [*((release, "dense") for release in RELEASES), ("16d9681", "hybrid")])
def test_canary_of_a_release_passes_on_a_running_server(tmp_path, release, kind):
    """46f07dd wrote no hybrid for llama-server."""
    old = checkout(release, tmp_path / release)
    output(sys.executable, "-m", "tqconf", "canary", tmp_path / "canary", "--kind", kind, cwd=old, PYTHONPATH=str(old))

    with llama.running(tmp_path / "canary" / "canary.gguf", f"{llama.QUANTIZED} -c 1024", tmp_path) as url:
        ran = Ran(tmp_path, f"--tq-server={url}", "--tq-may-crash", *CASES)

    assert (ran.status, ran.report["scope"]["quantization"]) == (0, "shown"), ran.output
    assert "passed" in outcomes(ran.report, "E2E-2"), "it was recognised as a canary"
    assert any("test_state.py" in result["id"] for result in ran.report["results"]) == (kind == "hybrid")
