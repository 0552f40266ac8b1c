"""A real model and its control take turns, and the cases share each boot."""

import ast
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml

from tests import scripted_gpus
from tests.plugin.test_ordering import case
from tests.support import ROOT, Ran, load_recipe, outcomes
from tqconf.plugin.serving import Serving
from tqconf.plugin.state import Run
from tqconf.recipes.recipe_files import SHIPPED
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.target import Target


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
    served, kernel = case("served", "e2e/test_real_model.py", served=spec), case("kernel", "test_decode.py")
    served.iter_markers, served.get_closest_marker = lambda name: [], lambda name: None
    config = SimpleNamespace(
        option=SimpleNamespace(tq_timeout=30, tq_boot_timeout=None), pluginmanager=pytest.PytestPluginManager()
    )
    run = Run(Target("server", 120, None), False, [], [spec], None, None, False)
    serving = Serving(SimpleNamespace(config=config, items=[served, served, kernel]), run, tmp_path)

    with closing(serving.pool):
        server = serving.pool.get(spec)
        list(serving.pytest_runtest_teardown(served, nextitem=served))
        assert server.healthy()
        list(serving.pytest_runtest_teardown(served, nextitem=kernel))
        assert not server.healthy()


def test_served_cases_take_only_what_they_can_be_given_ahead_of_their_turn():
    for file in (ROOT / "suites" / "e2e").glob("test_*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                decorators = " ".join(map(ast.unparse, node.decorator_list))
                fixtures = {argument.arg for argument in node.args.args if argument.arg not in decorators}

                assert fixtures <= {"served", "run", "seed", "case_id"}, f"see Serving._call, for {node.name}"
