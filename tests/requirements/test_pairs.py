"""tests/long/test_requirements.py runs every pair. These are the ones that no other test here covers."""

import pytest

from tests.requirements.subjects import PAIRS, outcomes_of
from tqconf.spec.catalog import requirements


def test_every_requirement_has_a_subject_that_passes_it_and_one_that_fails_it():
    assert list(PAIRS) == list(requirements())
    assert [id for id, pair in PAIRS.items() if not (callable(pair.passes) and callable(pair.fails))] == []


@pytest.mark.parametrize("requirement", ["E2E-7", "E2E-8", "E2E-21"])
def test_failing_subject_fails(requirement, tmp_path):
    found, report = outcomes_of(PAIRS[requirement].fails, requirement, tmp_path)

    assert "failed" in found, report["results"]
