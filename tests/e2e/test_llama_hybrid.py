"""The hybrid canary in a real llama-server. tests/long/test_llama_hybrid.py has the other cases, and planted faults."""

import re

from tests import llama
from tests.support import Ran, outcomes


def test_state_is_right_through_accepted_and_rejected_mtp_drafts(tmp_path):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 1024 {llama.MTP}", "hybrid-canary")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "state_through or asked_for", "suites/e2e")

    assert (ran.status, outcomes(ran.report, "E2E-22"), outcomes(ran.report, "E2E-19")) == (0, {"passed"}, {"passed"})
    log = next(ran.folder.glob("logs/*-recipe.log")).read_text()
    accepted, drafted = map(int, re.search(r"(\d+) accepted / +(\d+) generated", log).groups())
    assert drafted / 4 < accepted < drafted * 3 / 4
