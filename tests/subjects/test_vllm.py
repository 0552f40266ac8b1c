"""The suite against real vLLM 0.35.0, with no GPU."""

import re

import pytest

import reference_backend
from tests.support import Ran, faults, outcomes, vllm_python
from tools.cures import NO_VERIFY_GRAPHS
from tools.planting import Edit, EditedBuild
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
    cases = "not (test_decode or test_format or architecture or replay_follows or one_request)"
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


def test_cases_on_the_lock_and_on_graphs_pass_only_where_those_happened(python):
    """This runner locks without the usual name, and takes no full graphs under speculation."""
    runner = "v1/worker/gpu/model_runner.py"
    edits = [
        Edit(runner, "import lock_workspace, use_workspace_lane", "import lock_workspace as seal, use_workspace_lane"),
        Edit(runner, "            lock_workspace()\n", "            seal()\n"),
        NO_VERIFY_GRAPHS,
    ]
    cases = [
        "test_workspace.py::test_longest_context_after_the_lock[graphs=piecewise-model=dense-chunked_prefill=false]",
        "test_planning.py::test_decode_graphs_hold_whole_verify_steps[model=qwen3-8b-drafts=3]",
        "test_graphs.py::test_capture_reads_nothing_back_to_the_host[model=dense-speculation=ngram]",
    ]

    report = EditedBuild("vllm", edits, python).run("--tq-device=cpu", *(f"suites/engine/{case}" for case in cases))

    assert faults(report) == {"workspace-locked-unchunked"}
    assert (outcomes(report, "ENG-3"), outcomes(report, "ENG-15")) == ({"unsupported"}, {"unsupported"})


def test_sm86_gets_its_own_number_format(python):
    report = EditedBuild("vllm", python=python).run("-m", "sm86", "--tq-device=cpu", "-k", "distortion and k8v4")

    assert faults(report) == {"ampere-key-clip"}


def test_build_that_cannot_be_driven_is_an_error_that_names_what_is_missing(python):
    renamed = Edit("v1/worker/workspace.py", "def reset_workspace_manager", "def forget_workspace_manager")
    report = EditedBuild("vllm", [renamed], python).run("--tq-device=cpu", "-k", "test_slot_size")

    assert (report["verdict"], outcomes(report)) == ("incomplete", {"error"})
    assert "reset_workspace_manager" in report["results"][0]["message"]


def test_reference_backend_passes_where_stock_fails(python, tmp_path):
    cases = "(replayed_verify and ngram) or change_nothing or beyond_float16 or soft_cap"
    ran = Ran(tmp_path, "--tq-device=cpu", "-k", cases, command=[python, "-m", "tqconf", "run"], TQCONF_BACKEND="1")

    assert ran.status == 0, ran.output
    assert {result["requirement"] for result in ran.report["results"]} >= {"ENG-4", "ENG-5", "KER-12", "KER-14"}
    assert ran.report["environment"]["TQCONF_BACKEND"] == "1"
    assert ran.report["subject"]["edited files"] == "none"


def test_reference_backend_is_off_unless_asked_for_and_refuses_what_it_does_not_fit(monkeypatch):
    """This environment has no vLLM, so any import of it fails."""
    monkeypatch.delenv(reference_backend.SWITCH, raising=False)
    reference_backend.register()

    for value, complaint in [("1", "does not fit this vLLM .*0.35.0"), ("yes", "must be 0 or 1")]:
        monkeypatch.setenv(reference_backend.SWITCH, value)
        with pytest.raises(RuntimeError, match=complaint):
            reference_backend.register()
