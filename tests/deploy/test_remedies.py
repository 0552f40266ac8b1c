"""How the search for a change meets runs that end early. tests/long/test_check.py has it with real runs."""

import queue
import signal
import subprocess
import threading

import pytest

from tests.support import ROOT
from tqconf.deploy import remedies
from tqconf.deploy.judging import VariantResults
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.recipe_files import read_launch
from tqconf.report.model import Result

INPUTS = DeploymentInputs.of(read_launch(str(ROOT / "tests" / "launch" / "mtp-defaults.sh")))
FAILED = Result("suites/engine/test_deployment.py::test_step[deployment=given]", "ENG-4", "failed")
VERDICT = VariantResults([FAILED], [])


def test_case_that_never_ran_is_not_taken_for_mended(monkeypatch):
    verified = []

    def judge(title, arguments, variants):
        verified.extend(variants if title == "verifying" else [])
        return dict.fromkeys(variants, VariantResults([], ["the run was interrupted"]))

    monkeypatch.setattr(remedies, "judge", judge)

    assert remedies.find_remedies(INPUTS, VERDICT, [], emulated=True) == {}
    assert [workaround.name for variant in verified for workaround in variant] == ["TQCONF_BACKEND=1"]


def test_interrupt_ends_the_search_and_the_run_beside_it(monkeypatch):
    beside, runs = queue.Queue(), []
    monkeypatch.setattr("tqconf.runner.runs._runs", runs)

    def judge(title, arguments, variants):
        if threading.current_thread() is threading.main_thread():  # Python raises it nowhere else
            beside.put(beside.get())
            raise KeyboardInterrupt
        runs.append(run := subprocess.Popen(["sleep", "20"]))
        beside.put(run)
        run.wait()
        return {}

    monkeypatch.setattr(remedies, "judge", judge)

    with pytest.raises(KeyboardInterrupt):
        remedies.find_remedies(INPUTS, VERDICT, [], emulated=True)
    assert beside.get().returncode == -signal.SIGTERM
