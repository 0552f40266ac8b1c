"""The hybrid canary in a real llama-server, as it is and with faults in its recurrent state."""

import subprocess
from pathlib import Path

import pytest

from tests import llama
from tests.support import Ran, outcomes, tqconf

pytestmark = pytest.mark.servers

FLAGS = f"{llama.QUANTIZED} -c 1024"


def test_state_cases_pass_with_mtp(tmp_path):
    """There is one slot, since llama.cpp 9222 does lose the state of a request that drafts beside others."""
    recipe = llama.recipe(tmp_path, f"{FLAGS} -np 1 {llama.MTP}", "hybrid-canary")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "(test_state.py and not side_by) or accepted_and", "suites/e2e")

    assert [outcomes(ran.report, f"E2E-{number}") for number in (3, 22, 23)] == [{"passed"}] * 3, ran.output


def test_states_are_right_side_by_side_and_from_a_file_without_mtp(tmp_path):
    recipe = llama.recipe(tmp_path, FLAGS, "hybrid-canary")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "states_side_by_side or from_a_file", "suites/e2e")

    assert [result["outcome"] for result in ran.report["results"]] == ["passed"] * 2, ran.output


@pytest.mark.parametrize("drafter", ["", "-md some.gguf --draft-max 3 -td 1", f"{llama.MTP} -md head.gguf -td 1"])
def test_real_hybrid_model_gets_the_canary_with_any_drafter(tmp_path, drafter):
    recipe = llama.recipe(tmp_path, f"{FLAGS} {drafter}", "Qwen3.6-35B-A3B.gguf")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "--tq-canary", "-k", "state_through", "suites/e2e")

    assert outcomes(ran.report) == {"passed"}, ran.output
    assert ("draft acceptance" in next(ran.folder.glob("logs/*-recipe.log")).read_text()) == bool(drafter)


@pytest.mark.parametrize(
    ("fault", "case"), [("KEEPS_REJECTED_DRAFTS", "state_through"), ("KEEPS_THE_LAST_REQUEST", "new_request")]
)
def test_fault_in_the_state_is_named(tmp_path, fault, case):
    assert_fault_in_the_state_is_named(tmp_path, fault, case, f"{FLAGS} {llama.MTP}", "hybrid-canary")


def assert_fault_in_the_state_is_named(tmp_path, fault, case, flags, model):
    source, library = Path(__file__).with_name("planted_llama.c"), tmp_path / "planted.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-D{fault}", source, "-o", library], check=True)
    recipe = llama.recipe(tmp_path, flags, model)
    recipe.write_text(f"LD_PRELOAD={library} {recipe.read_text()}")

    (result,) = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", case, "suites/e2e").report["results"]

    assert result["outcome"] == "failed"
    assert "the recurrent state" in result["message"] or "the convolution's window" in result["message"]


def test_written_canary_is_recognised_in_a_running_server(tmp_path):
    assert tqconf("canary", tmp_path, "--kind", "hybrid").returncode == 0

    with llama.running(tmp_path / "canary-mtp.gguf", f"{FLAGS} {llama.MTP}", tmp_path) as url:
        ran = Ran(tmp_path, f"--tq-server={url}", "-k", "state_through", "suites/e2e")

    assert outcomes(ran.report, "E2E-22") == {"passed"}, ran.output
