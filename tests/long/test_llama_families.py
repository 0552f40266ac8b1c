"""The Gemma 4 and Nemotron-H canaries in a real llama-server."""

import pytest

from tests import llama
from tests.long.test_llama_hybrid import assert_fault_in_the_state_is_named
from tests.support import Ran, outcomes, tqconf

pytestmark = pytest.mark.servers

FLAGS = f"{llama.QUANTIZED} -c 1024"


@pytest.mark.parametrize(("kind", "requirements"), [("gemma4", [2, 5, 6, 11, 19]), ("nemotron-h", [2, 5, 11, 22, 23])])
def test_canary_passes(tmp_path, kind, requirements):
    recipe = llama.recipe(tmp_path, FLAGS, f"{kind}-canary")
    cases = "test_active.py or 200 or first_and_last or test_state.py"

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", cases, "suites/e2e")

    assert outcomes(ran.report) == {"passed"}, ran.output
    assert all(outcomes(ran.report, f"E2E-{number}") for number in requirements)


def test_mamba_state_that_the_last_request_left_is_named(tmp_path):
    assert_fault_in_the_state_is_named(tmp_path, "KEEPS_THE_LAST_REQUEST", "new_request", FLAGS, "nemotron-h-canary")


@pytest.mark.parametrize("kind", ["gemma4", "nemotron-h"])
def test_written_canary_is_recognised_and_shows_a_cache_that_is_not_quantized(tmp_path, kind):
    assert tqconf("canary", tmp_path, "--kind", kind).returncode == 0

    with llama.running(tmp_path / "canary.gguf", "-c 400", tmp_path) as url:
        ran = Ran(tmp_path, f"--tq-server={url}", "-k", "turboquant_is_active", "suites/e2e")

    assert [result["symptom"] for result in ran.report["results"]] == ["not-quantized"], ran.output
