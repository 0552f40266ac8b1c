"""A real model and its control take turns, and the control's answers are recorded so that it seldom boots."""

import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml

from tests import scripted_gpus
from tests.added_cases import project_with_cases
from tests.plugin.test_ordering import case
from tests.servers.test_pool import SCRIPT, room_for, server_with
from tests.support import ROOT, Ran, load_recipe, outcomes
from tqconf.machine import gpus
from tqconf.plugin.serving import Serving
from tqconf.plugin.state import Run
from tqconf.recipes.recipe_files import SHIPPED
from tqconf.servers.launcher import Launcher
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.process import Command
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.target import Target

CONFIG = SimpleNamespace(
    option=SimpleNamespace(tq_timeout=30, tq_boot_timeout=None, verbose=0),
    pluginmanager=pytest.PytestPluginManager(),
)
NOTES_THE_LOCK = """
import fcntl
from tqconf.outcomes.measurements import note

def lock_on(gpu):
    with gpu.lock_file().open() as file:
        for held, wanted in [("exclusive", fcntl.LOCK_SH), ("shared", fcntl.LOCK_EX)]:
            try:
                fcntl.flock(file, wanted | fcntl.LOCK_NB)
            except BlockingIOError:
                return held
"""
TAKING_TURNS = """
from tqconf.e2e.control_record import recorded
from tqconf.e2e.text import reply_to

pytestmark = requirement("E2E-13")

@recorded
def lock_while_it_answers(server, gpu):
    reply_to(server, "known beforehand", 1)
    note("leaked", "from the record")
    return lock_on(gpu)

def test_first(served):
    reply_to(served, "first", 1)
    reply_to(served.require_control(), "first", 1)

@pytest.mark.skip
def test_skipped(served):
    pathlib.Path("skipped case ran").touch()

def test_with_a_fixture(served, tmp_path):
    reply_to(served, "second", 1)
    note("during", os.environ["PYTEST_CURRENT_TEST"])

@asks_control(lambda case: lock_while_it_answers(case.control, case.gpu))
def test_on_record(served, run):
    reply_to(served, "third", 1)
    note("lock while recording", lock_while_it_answers(served.require_control(), run.target.gpu))
    note("lock", lock_on(run.target.gpu))

def test_not_on_record(served):
    reply_to(served, "fourth", 1)
    note("answer", reply_to(served.require_control(), "fourth", 1).text)
"""


def shipped_recipe_on_a_stand_in(folder, more_flags=""):
    recipe = yaml.safe_load((SHIPPED / "sm120-qwen3.6-27b-4bit_nc-mtp.yaml").read_text())
    recipe["launch"] = f"{sys.executable} {ROOT}/tests/servers/weak_model.py serve"
    recipe["flags"] += f" {more_flags}"
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def boots(ran):
    logs = sorted((ran.folder / "logs").iterdir(), key=lambda log: int(log.name.partition("-")[0]))
    return ["control" if log.stem.endswith("-control") else "tested" for log in logs]


def test_cases_that_all_ask_the_control_share_its_boot(tmp_path):
    gpu = scripted_gpus.variables([scripted_gpus.RTX_5090]) | {"CUDA_VISIBLE_DEVICES": "0"}  # it holds one server

    ran = Ran(tmp_path, f"--tq-recipe={shipped_recipe_on_a_stand_in(tmp_path)}", "-m", "not throughput", **gpu)

    results = {result["id"].partition("::")[2]: result for result in ran.report["results"]}
    questions = results["test_answers_short_questions[server=given-language=korean]"]
    assert boots(ran) == ["tested", "control", "tested"], ran.output  # the longest needles do not fit the control
    assert (questions["outcome"], questions["facts"]) == ("unsupported", {"beyond the model": "3 of 3"})
    assert outcomes(ran.report, "E2E-5") == outcomes(ran.report, "E2E-11") == {"passed"}, ran.output
    assert ran.report["subject"]["model"] == "weak"


def test_servers_stop_before_the_cases_that_need_their_memory(tmp_path):
    spec = ServerSpec.of(load_recipe(str(shipped_recipe_on_a_stand_in(tmp_path))))
    served, kernel = case("served", served=spec), case("kernel")
    run = Run(Target("server", 120, None), False, [], [spec], None, None, False)
    serving = Serving(SimpleNamespace(config=CONFIG, items=[served, served, kernel]), run, tmp_path)

    with closing(serving.pool):
        server = serving.pool.get(spec)
        list(serving.pytest_runtest_teardown(served, nextitem=served))
        assert server.healthy()
        list(serving.pytest_runtest_teardown(served, nextitem=kernel))
        assert not server.healthy()


def test_each_case_runs_in_its_own_turn_and_only_a_new_question_boots_the_control_again(tmp_path):
    variables = project_with_cases(tmp_path, NOTES_THE_LOCK + TAKING_TURNS)
    variables |= scripted_gpus.variables([scripted_gpus.RTX_5090]) | {"CUDA_VISIBLE_DEVICES": "0"}

    ran = Ran(tmp_path, f"--tq-recipe={shipped_recipe_on_a_stand_in(tmp_path)}", **variables)

    _, skipped, with_a_fixture, on_record, not_on_record = ran.report["results"]
    assert (skipped["outcome"], (tmp_path / "skipped case ran").exists()) == ("skipped", False), ran.output
    assert with_a_fixture["facts"] == {"during": f"{with_a_fixture['id']} (call)"}
    assert on_record["facts"] == {"lock while recording": "exclusive", "lock": "shared"}
    assert not_on_record["facts"] == {"answer": " word0"}
    assert boots(ran) == ["tested", "control", "tested", "control"]


def test_later_servers_boot_while_an_earlier_one_serves_and_keep_timing_off_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "LOCKS", tmp_path)
    gpu = gpus.Gpu(0, "GPU-0", "a card", 120, "", 0, 0, unified=False)
    first, second, third = specs = [server_with(preset) for preset in ("4bit_nc", "k8v4", "3bit_nc")]
    items = [case(spec.name, served=spec) for spec in specs]
    monkeypatch.setattr(MemoryBudget, "now", lambda *arguments: room_for(2))
    monkeypatch.setattr(
        Launcher, "command", lambda _, recipe, port: Command([sys.executable, SCRIPT, str(port), "good"])
    )
    run = Run(Target("server", 120, gpu), False, [], specs, None, None, False)
    serving = Serving(SimpleNamespace(config=CONFIG, items=items), run, tmp_path)
    helpers = {}
    exec(NOTES_THE_LOCK, helpers)

    with closing(serving):
        finished = serving.pool.get(first)
        list(serving.pytest_runtest_teardown(items[0], nextitem=items[1]))

        assert serving.pool.get(second).healthy()
        assert (finished.healthy(), serving.pool.is_booting, helpers["lock_on"](gpu)) == (False, True, "shared")
        serving.finish_boots()
        assert (serving.pool.is_up(third), helpers["lock_on"](gpu)) == (True, None)
