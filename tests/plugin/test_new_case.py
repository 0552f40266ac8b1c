"""A case that someone adds reaches each command through its marker alone. The server is a real llama-server."""

import json
import os

from tests import llama
from tests.added_cases import project_with_cases
from tests.support import Ran, tqconf

CASES = """
from tqconf.canaries.tasks import copy_task
from tqconf.e2e.copying import assert_copies
from tqconf.outcomes.measurements import note_speed
from tqconf.speed.timing import decode_rate

pytestmark = [requirement("E2E-2"), needs(Need.CANARY)]

@judges_deployments
def test_marked(served, seed):
    assert_copies(served, copy_task(20, 8, seed))

def test_unmarked(served, seed):
    assert_copies(served, copy_task(20, 8, seed))

@ranks_variants
def test_speed(served, seed):
    note_speed("tokens/s", decode_rate(assert_copies(served, copy_task(40, 16, seed))))
"""


def passed(folder):
    results = json.loads((folder / "report.json").read_text())["results"]
    return {result["id"].split("::")[1].split("[")[0] for result in results if result["outcome"] == "passed"}


def test_marked_case_reaches_run_check_and_isolate(tmp_path):
    variables = project_with_cases(tmp_path, CASES)
    variables["PATH"] = f"{os.environ['PATH']}:{llama.llama_server().parent}"  # where `check` looks for it
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 128")
    options = {"cwd": tmp_path, "env": os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}}

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", **variables)
    checked = tqconf("check", recipe, "--", f"--tq-report={tmp_path / 'check'}", **options)
    isolated = tqconf("isolate", recipe, "--logs", tmp_path / "isolate", **options)

    assert passed(ran.folder) == {"test_marked", "test_unmarked", "test_speed"}, ran.output
    assert passed(tmp_path / "check") == {"test_marked"}, checked.stdout + checked.stderr
    assert passed(tmp_path / "isolate" / "round-1") == {"test_marked", "test_speed"}, isolated.stdout + isolated.stderr
