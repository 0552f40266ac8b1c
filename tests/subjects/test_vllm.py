"""The suite against real vLLM 0.35.0, with no GPU."""

import os
import subprocess

import pytest

import reference_backend
from tests.support import ROOT, Ran, faults, outcomes, vllm_python
from tqconf.spec.catalog import faults as known_faults

THREE = {"verify-graph-drops-context", "verify-trusts-host-lengths", "prefill-drops-cached-prefix"}
KERNEL_FAULTS = {"fp16-metadata-overflow", "odd-head-size", "softcap-alibi-ignored"}
ENGINE_FAULTS = {
    "workspace-locked-unchunked",
    "long-prefill-out-of-memory",
    "head-size-512",
    "unquantized-layers-waste-cache",
}


@pytest.fixture(scope="module")
def python():
    return vllm_python("0.35.0")


def test_reference_backend_is_off_unless_asked_for_and_refuses_what_it_does_not_fit(monkeypatch):
    """This environment has no vLLM, so any import of it fails."""
    monkeypatch.delenv(reference_backend.SWITCH, raising=False)
    reference_backend.register()

    monkeypatch.setenv(reference_backend.RAY_COPIES, "MINE")
    for value, complaint in [("1", "does not fit this vLLM .*0.35.0"), ("yes", "must be 0 or 1")]:
        monkeypatch.setenv(reference_backend.SWITCH, value)
        with pytest.raises(RuntimeError, match=complaint):
            reference_backend.register()
    assert os.environ[reference_backend.RAY_COPIES] == "MINE,TQCONF_BACKEND"


def test_stock_release_fails_the_case_of_each_of_its_faults(python, tmp_path):
    """tests/long/test_stock_release.py runs most cases."""
    slugs = THREE | KERNEL_FAULTS | ENGINE_FAULTS
    cases = [f"suites/{known_faults()[slug].case}" for slug in sorted(slugs)]
    passing = "suites/kernels/test_format.py::test_slot_size[preset=4bit_nc]"
    ran = Ran(tmp_path, "-m", "sm120", "--tq-device=cpu", *cases, passing, command=[python, "-m", "tqconf", "run"])

    assert (ran.status, faults(ran.report)) == (1, slugs), ran.output
    assert outcomes(ran.report, "KER-1") == {"passed"}
    assert all(result["fault"] for result in ran.report["results"] if result["outcome"] == "failed")


def test_flags_that_are_read_from_its_log_give_the_same_settings(python, tmp_path):
    command = [python, "-m", "tests.subjects.log_round_trip", tmp_path / "server.log"]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-2000:]


def test_timed_decode_leaves_out_the_planning_on_the_host(python):
    done = subprocess.run([python, "-m", "tests.subjects.planned_decode"], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-2000:]
