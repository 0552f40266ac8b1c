"""No log gets another engine's or another cache type's fault."""

import pytest

from tests.diagnosis.logs import RUNNING, before, shown
from tests.diagnosis.test_diagnose import HEALTHY, LOGS, named, of


def test_forks_own_lines_are_a_servers_log():
    found = of("slot create_check: id  0 | task 7 | created context checkpoint 2 of 32")

    assert (found.engine.name, found.why_inconclusive) == ("llamacpp", "the log ends in the middle of a request")


def test_turboquants_case_is_offered_only_for_its_own_failure():
    error = "AssertionError: Workspace is locked but allocation from '{file}.py:9:f' requires 9 MB"

    assert "tqconf repro workspace-locked" in shown(error.format(file="turboquant_attn"))
    assert "tqconf repro" not in shown(error.format(file="modular_kernel"))


def test_turboquant_is_blamed_only_if_it_is_in_use():
    error = "NotImplementedError: The page size of the layer is not divisible by the maximum page size."
    start = before(HEALTHY, "Resolved architecture")
    other = start.replace("turboquant_4bit_nc", "fp8")

    assert of(start + error).cause.fault.slug == "pages-do-not-unify"
    assert of(other + error).cause is of(HEALTHY + other + error).cause is None
    assert "The cache type is fp8. TurboQuant is not in use." in shown(other + error)
    assert shown(error).startswith("The cause is unknown")
    assert "Only if TurboQuant is in use: pages-do-not-unify" in shown(error)


def test_another_backends_reason_is_not_turboquants():
    text = (LOGS / "signatures" / "sinks-refused.log").read_text()

    assert named(of(text.replace("TURBOQUANT: [attention sinks", "TURBOQUANT: [head_size"))) == []


def test_no_engine_gets_anothers_advice():
    illegal = "CUDA error: an illegal memory access was encountered"

    assert "CUDA_LAUNCH_BLOCKING" in shown(RUNNING["vllm"] + illegal)
    assert "workaround" not in shown(RUNNING["llama"] + illegal)
    assert "workaround" not in shown(RUNNING["vllm"] + "OSError: libcuda.so.1 not found")
    assert "workaround" not in shown("[server] listening on http://127.0.0.1:80\nggml/src/fattn.cu:9: fatal error")
    assert "workaround" not in shown('  File "/sglang/srt/a.py", line 1\nRuntimeError: CUDA out of memory')


def test_type_of_another_fork_is_not_a_misspelling():
    text = (LOGS / "reported" / "llama-misspelt-type.log").read_text().replace("turbo4_0", "turbo3_tcq")

    assert named(of(text)) == ["cache-type-not-in-build"]
    assert "this build's: turbo2, turbo3, turbo4" in shown(text)


@pytest.mark.parametrize(
    "text",
    [
        "\n",
        (LOGS / "reported" / "not-a-log.log").read_text(),
        "error: You must be logged in to the server (Unauthorized)",
        "vllm serve model --kv-cache-dtype turboquant_4bit_nc",
        bytes(range(256)) * 9,
    ],
    ids=range(5),
)
def test_other_text_is_no_servers_log(text):
    assert not of(text).is_servers_log
