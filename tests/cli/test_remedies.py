"""How the search for a change meets runs that end early. tests/long/test_check.py has it with real runs."""

import threading

import pytest

from tqconf.cli import remedies
from tqconf.cli.judging import VariantResults
from tqconf.report.model import Result
from tqconf.servers.recipe_files import load_recipe

RECIPE = load_recipe("sm120-qwen3.6-27b-4bit_nc-mtp")
FAILED = Result("suites/engine/test_deployment.py::test_step[deployment=given]", "ENG-4", "failed")
VERDICT = VariantResults([FAILED], [])


def test_case_that_never_ran_is_not_taken_for_mended(monkeypatch):
    verified = []

    def judge(title, arguments, variants):
        verified.extend(variants if title == "verifying" else [])
        return dict.fromkeys(variants, VariantResults([], ["the run was interrupted"]))

    monkeypatch.setattr(remedies, "judge", judge)

    assert remedies.find_remedies(RECIPE, VERDICT, []) == {}
    assert [fallback.name for variant in verified for fallback in variant] == ["TQCONF_BACKEND=1"]


def test_interrupt_ends_the_search(monkeypatch):
    def judge(title, arguments, variants):
        if threading.current_thread() is threading.main_thread():  # Python raises it nowhere else
            raise KeyboardInterrupt
        return {}

    monkeypatch.setattr(remedies, "judge", judge)

    with pytest.raises(KeyboardInterrupt):
        remedies.find_remedies(RECIPE, VERDICT, [])
