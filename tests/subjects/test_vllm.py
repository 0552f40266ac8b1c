"""The suite against real vLLM 0.35.0, with no GPU."""

import re

import pytest

import reference_backend
from tests.support import Ran, faults, outcomes, vllm_python
from tests.vllm_edits import VERIFY_FROM_DEVICE_LENGTHS
from tools.planting import Edit, EditedBuild
from tqconf.spec.catalog import faults as known_faults

THREE = {"verify-graph-drops-context", "verify-trusts-host-lengths", "prefill-drops-cached-prefix"}
KERNEL_FAULTS = {"fp16-metadata-overflow", "odd-head-size", "softcap-alibi-ignored"}
DOWNGRADING_PLUGIN = """
import logging

def apply():
    from vllm.v1.attention.backends.turboquant_attn import AttentionCGSupport, TurboQuantMetadataBuilder

    TurboQuantMetadataBuilder._cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    logging.getLogger("genesis.apply_all").info("[Genesis] applied: %s", "P65 no verify graphs")
"""


@pytest.fixture(scope="module")
def python():
    return vllm_python("0.35.0")


def test_stock_release_fails_and_names_its_faults(python, tmp_path):
    """`make test-releases` runs the cases that are passed over here."""
    cases = "not (test_decode or test_format or architecture or schedules or replay_follows or one_request)"
    cases += " and not (planned_and_allocated and not qwen3.6)"
    ran = Ran(tmp_path, "-m", "sm120", "--tq-device=cpu", "-k", cases, command=[python, "-m", "tqconf", "run"])

    assert ran.status == 1, ran.output
    assert faults(ran.report) == THREE | KERNEL_FAULTS | {"workspace-locked-unchunked"}
    assert outcomes(ran.report) == {"passed", "failed", "unsupported"}
    assert "FAIL: vllm 0.35.0 for sm120, emulated on the CPU" in ran.output
    for slug in THREE:
        fault = known_faults()[slug]
        told = re.escape(f"known fault: {slug}  {fault.link}\n  workaround:  {fault.workaround}")
        assert re.search(rf"error \S+, limit \S+;.*\n  {told}", ran.output)
    assert "| qwen3.6-27b | works | works | works | works |" in ran.markdown
    assert "| gemma-4 | refused | refused | refused | refused |" in ran.markdown
    assert all(
        case.startswith("suites/e2e") or why == "needs a GPU" for case, why in ran.report["scope"]["left_out"].items()
    )


def test_verify_fix_cures_two_faults_and_not_the_third(python):
    cases = "replayed_verify or replay_follows or change_nothing or test_batch"
    report = EditedBuild("vllm", [VERIFY_FROM_DEVICE_LENGTHS], python).run("--tq-device=cpu", "-k", cases)

    assert faults(report) == {"prefill-drops-cached-prefix"}
    assert report["subject"]["edited files"] == f"vllm/{VERIFY_FROM_DEVICE_LENGTHS.file}"
    assert [outcomes(report, requirement) for requirement in ("ENG-4", "ENG-5", "ENG-8")] == [{"passed"}] * 3


def test_sm86_gets_its_own_number_format(python):
    report = EditedBuild("vllm", python=python).run("-m", "sm86", "--tq-device=cpu", "-k", "distortion and k8v4")

    assert faults(report) == {"ampere-key-clip"}


def test_plugin_patches_reach_the_cases_and_the_report(python, tmp_path):
    (tmp_path / "patches-1.dist-info").mkdir()
    (tmp_path / "patches-1.dist-info" / "METADATA").write_text("Name: patches\nVersion: 1\n")
    (tmp_path / "patches-1.dist-info" / "entry_points.txt").write_text("[vllm.general_plugins]\nmine = patches:apply\n")
    (tmp_path / "patches.py").write_text(DOWNGRADING_PLUGIN)

    ran = Ran(tmp_path, "--tq-device=cpu", "-k", "replayed_verify and ngram", command=[python, "-m", "tqconf", "run"])

    assert ran.status == 0, ran.output
    assert ran.report["subject"]["patches"] == "P65"
    assert "mine" in ran.report["subject"]["plugins"]
    assert ran.report["results"][0]["facts"]["graph mode"] == "PIECEWISE"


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
