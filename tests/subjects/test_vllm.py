"""The suite against real vLLM 0.35.0, with no GPU."""

import re

import pytest

import reference_backend
from tests.support import Ran, faults, outcomes, vllm_python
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


def test_stock_release_fails_and_names_its_faults(python, tmp_path):
    """`make test-releases` runs the cases that are passed over here."""
    cases = (
        "not (test_decode or test_format or architecture or replay_follows or one_request or twice or inner_product)"
    )
    cases += " and not (planned_and_allocated and not qwen3.6) and not (block_pool or planning_edges or test_axes)"
    cases += " and not (whole_model or every_choice or most_requests or cache_flag or test_values.py and unusual)"
    ran = Ran(tmp_path, "-m", "sm120", "--tq-device=cpu", "-k", cases, command=[python, "-m", "tqconf", "run"])

    assert ran.status == 1, ran.output
    assert faults(ran.report) == THREE | KERNEL_FAULTS | ENGINE_FAULTS
    assert all(result["fault"] for result in ran.report["results"] if result["outcome"] == "failed")
    assert outcomes(ran.report) == {"passed", "failed", "unsupported"}
    assert outcomes(ran.report, "ENG-11") == {"failed"}
    assert "FAIL: vllm 0.35.0 for sm120, emulated on the CPU" in ran.output
    for slug in THREE:
        fault = known_faults()[slug]
        (told,) = [paragraph for paragraph in ran.output.split("\n\n") if paragraph.startswith(f"{slug}  (")]
        assert all(fact in told for fact in (fault.users_see, fault.workaround, fault.link))
        assert re.search(r"error \S+, limit \S+;", told)
    last_screen = "\n".join(ran.output.splitlines()[-22:])
    assert [slug for slug in faults(ran.report) if slug not in last_screen] == []
    assert "| qwen3.6-27b | works | works | works | works |" in ran.markdown
    assert "| gemma-4 | refused | refused | refused | refused |" in ran.markdown
    assert all(
        case.startswith("suites/e2e") or why == "needs a GPU" for case, why in ran.report["scope"]["left_out"].items()
    )


def test_reference_backend_is_off_unless_asked_for_and_refuses_what_it_does_not_fit(monkeypatch):
    """This environment has no vLLM, so any import of it fails."""
    monkeypatch.delenv(reference_backend.SWITCH, raising=False)
    reference_backend.register()

    for value, complaint in [("1", "does not fit this vLLM .*0.35.0"), ("yes", "must be 0 or 1")]:
        monkeypatch.setenv(reference_backend.SWITCH, value)
        with pytest.raises(RuntimeError, match=complaint):
            reference_backend.register()
