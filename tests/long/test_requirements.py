"""Each requirement, passed by one subject and failed by another."""

import pytest

from tests.requirements.subjects import PAIRS, outcomes_of

EACH = pytest.mark.parametrize(
    "requirement", [pytest.param(id, id=f"{id}-gpu" if pair.needs_gpu else id) for id, pair in PAIRS.items()]
)


@EACH
def test_passing_subject_passes(requirement, tmp_path):
    found, report = outcomes_of(PAIRS[requirement].passes, requirement, tmp_path)

    assert found == {"passed"}, report["results"]


@EACH
def test_failing_subject_fails(requirement, tmp_path):
    found, report = outcomes_of(PAIRS[requirement].fails, requirement, tmp_path)

    assert "failed" in found, report["results"]
