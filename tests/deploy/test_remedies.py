"""Which changes the search verifies, and in which order. tests/long/test_check.py has it with real runs."""

import pytest

from tests.support import ROOT
from tqconf.deploy import remedies
from tqconf.deploy.judging import VariantResults
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.recipe_files import read_launch
from tqconf.recipes.variants import in_words
from tqconf.report.model import Result

INPUTS = DeploymentInputs.of(read_launch(str(ROOT / "tests" / "launch" / "mtp-defaults.sh")))
CASE = "suites/engine/test_deployment.py::test_step[deployment=given]"
PASSED = VariantResults([Result(CASE, "ENG-4", "passed")], [])
KNOWN = ["verify-graph-drops-context", "verify-trusts-host-lengths"]
FLAGS, BACKEND = "-cc.cudagraph_mode=PIECEWISE with --no-async-scheduling", "TQCONF_BACKEND=1"


def failed(*faults):
    return VariantResults([Result(CASE, "ENG-4", "failed", fault=fault) for fault in faults], [])


def searched(monkeypatch, verdict, outcome_of, *, is_enough=True):
    """Return the variants of each run by its title, the changes that were found, and those that were not tried."""
    runs = []

    def judge(title, arguments, variants):
        runs.append((title, list(map(in_words, variants))))
        return {variant: outcome_of(in_words(variant)) for variant in variants}

    monkeypatch.setattr(remedies, "judge", judge)
    search = remedies.RemedySearch(INPUTS, [], lambda variant, results: is_enough, emulated=True)
    search.run(verdict)
    return runs, list(map(in_words, search.found)), list(map(in_words, search.untried))


def test_known_faults_take_one_run_of_the_change_that_keeps_speculation(monkeypatch):
    runs, found, untried = searched(monkeypatch, failed(*KNOWN), lambda change: PASSED)

    assert (runs, found, untried) == ([("verifying", [FLAGS])], [FLAGS], [BACKEND, "no speculation"])


def test_search_goes_on_until_a_change_is_enough(monkeypatch):
    _, found, untried = searched(monkeypatch, failed(*KNOWN), lambda change: PASSED, is_enough=False)

    assert (found, untried) == ([FLAGS, BACKEND, "no speculation"], [])


def test_change_that_avoids_the_known_faults_is_not_offered_if_its_cases_fail(monkeypatch):
    _, found, _ = searched(monkeypatch, failed(*KNOWN), lambda change: failed(None) if change == FLAGS else PASSED)

    assert found == [BACKEND]


@pytest.mark.parametrize("mends", ["--no-async-scheduling", "no speculation"])
def test_unknown_fault_is_tried_with_each_setting_first(monkeypatch, mends):
    runs, found, _ = searched(monkeypatch, failed(None), lambda change: PASSED if change == mends else failed(None))

    assert (runs[0][0], runs[-1], found) == ("trying each setting", ("verifying", [mends]), [mends])


def test_case_that_never_ran_is_not_taken_for_mended(monkeypatch):
    runs, found, _ = searched(monkeypatch, failed(None), lambda change: VariantResults([], ["the run was interrupted"]))

    assert (runs[1:], found) == ([("verifying", [BACKEND])], [])
