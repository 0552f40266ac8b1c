"""A sample of `make mutants`. That the reference passes what its mutants fail is tested with the whole suite."""

import pytest

from tests.support import vllm_python
from tools.mutant import load_mutants
from tools.mutate import _compare, hunt
from tools.planting import EditedBuild
from tqconf.builds.patching import edited_files
from tqconf.spec.patches import Edit, StaleEdit

MUTANTS = {mutant.name: mutant for mutant in load_mutants()}


@pytest.mark.parametrize(
    ("name", "requirement"),
    [
        ("one-page-too-many", "KER-7"),
        ("window-off-by-one", "KER-14"),
    ],
)
def test_planted_fault_is_caught(name, requirement):
    """tests/long/test_requirements.py has a planted fault for each requirement."""
    assert hunt(MUTANTS[f"reference/{name}"]).text.split()[0] == requirement


@pytest.mark.parametrize("subject", ["reference", "vllm"])
def test_every_mutant_still_fits_its_subject(subject):
    package = (
        EditedBuild("vllm", python=vllm_python("0.35.0")) if subject == "vllm" else EditedBuild("reference")
    ).package()
    for mutant in MUTANTS.values():
        if mutant.subject == subject:
            edited_files(package, mutant.build.edits)  # raises if one does not fit
            assert all(edit.old != edit.new for edit in mutant.edits)


def test_harmless_change_is_not_cleared_by_two_runs_that_judged_nothing():
    errors = {"a case": {"outcome": "error", "fault": None}}

    assert not _compare(errors, errors).as_expected


def test_edit_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(StaleEdit, match="0 times"):
        EditedBuild("reference", [Edit("store.py", "no such text", "")]).write(tmp_path)
