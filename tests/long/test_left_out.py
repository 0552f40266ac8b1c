"""Nothing is dropped in silence."""

import re
from types import SimpleNamespace

import pytest

from reference_kernels.formats import PRESETS
from tests.listing import SUBJECTS, planned_report
from tqconf.plugin.markers import needs, needs_of
from tqconf.spec.catalog import requirements
from tqconf.spec.needs import MinContext, Need, unmet

pytestmark = pytest.mark.verdicts

OWN_PRESETS = {
    "own-layout": ["one", "two"],
    "llama-canary": ["q4_0"],
    "llama-real-model": ["the server's own"],
    "lucebox": ["auto"],
}
NOT_IN_THE_ID = {
    "test_each_context_one_token_longer_than_any_before": {"k8v4"},
    "test_chunk_of_the_whole_budget_after_the_lock": {"k8v4"},
    "test_each_step_twice_in_a_row": {"k8v4"},
    "test_most_requests_with_one_head": {"k8v4"},
    "test_chunk_across_a_hybrids_block_with_one_head": {"k8v4"},
    "test_flat_softmax_in_many_heads": {"k8v4"},
    "test_gemma_4_global_layer": {"k3v4_nc"},
    "test_unusual_head_size_on_each_path": {"k8v4"},
    "test_unusual_vectors": {"k8v4", "3bit_nc"},
}


def presets_in(case, subject):
    if "server=given" in case:
        return set(OWN_PRESETS[subject])
    named = re.search(r"(?:preset=|server=\w+\+)(\w+)", case)
    return {named[1]} if named else NOT_IN_THE_ID.get(re.search(r"::(\w+)", case)[1], {"4bit_nc"})


@pytest.mark.parametrize("subject", SUBJECTS)
def test_each_preset_and_requirement_has_a_case_that_runs_or_a_reason(tmp_path, subject):
    report = planned_report(tmp_path, subject)

    run = {(r["requirement"], preset) for r in report["results"] for preset in presets_in(r["id"], subject)}
    listed = report["scope"]["presets_left_out"]
    left_out = {(id, preset) for id, reasons in listed.items() for preset, reason in reasons.items() if reason}
    assert run | left_out == {(id, preset) for id in requirements() for preset in OWN_PRESETS.get(subject, PRESETS)}
    assert not run & left_out


def test_each_preset_gets_its_own_reason(tmp_path):
    listed = planned_report(tmp_path, "reference")["scope"]["presets_left_out"]

    assert listed["ENG-2"] == {"k3v4_nc": "needs a GPU"}
    assert listed["KER-2"]["k8v4"] == "no case has this preset"
    assert listed["E2E-2"]["3bit_nc"] == "it runs only with -m slow"
    assert listed["ENG-15"]["k8v4"] == "the reference has no planner"


def test_misspelt_need_is_an_error():
    case = SimpleNamespace(name="test_x", iter_markers=lambda name: [needs("consent").mark])

    with pytest.raises(TypeError, match="neither a Need nor a MinContext"):
        needs_of(case)


def test_need_is_met_only_if_it_is_listed():
    assert unmet([Need.CANARY, Need.GPU, MinContext(9), MinContext(8)], {Need.GPU}, 8) == [Need.CANARY, MinContext(9)]
