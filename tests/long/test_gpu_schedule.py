"""How cases share a GPU under `-n`. The GPU is scripted, and llama-server runs on the CPU."""

import pytest

from tests import llama, scripted_gpus
from tests.added_cases import project_with_cases
from tests.plugin.test_serving import NOTES_THE_LOCK
from tests.support import Ran

pytestmark = pytest.mark.servers

CASES = """
import psutil

pytestmark = requirement("E2E-2")

def look(run):
    note("lock", lock_on(run.target.gpu))
    note("worker", os.environ["PYTEST_XDIST_WORKER"])
    note("servers", sum(child.name() == "llama-server" for child in psutil.Process().children(recursive=True)))

@pytest.mark.parametrize("row", range(6))
def test_plain(run, row):
    look(run)

@large
@pytest.mark.parametrize("row", range(3))
def test_hungry(run, row):
    look(run)

@pytest.mark.throughput
def test_timed(run):
    look(run)

@pytest.mark.parametrize("row", range(3))
def test_served(served, run, row):
    served.connect()
    look(run)
"""


def test_large_cases_wait_for_the_servers_to_stop_and_timed_ones_have_the_gpu_alone(tmp_path):
    variables = project_with_cases(tmp_path, NOTES_THE_LOCK + CASES) | scripted_gpus.variables([scripted_gpus.RTX_3090])
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 128")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-n", "2", CUDA_VISIBLE_DEVICES="0", **variables)

    def seen(case, fact):
        return {result["facts"][fact] for result in ran.report["results"] if f"::test_{case}" in result["id"]}

    assert {result["outcome"] for result in ran.report["results"]} == {"passed"}, ran.output
    assert len(seen("served", "worker") | seen("hungry", "worker")) == 1
    assert seen("plain", "worker") - seen("served", "worker")
    assert (seen("served", "servers"), seen("hungry", "servers")) == ({"1"}, {"0"})
    assert (seen("plain", "lock"), seen("timed", "lock")) == ({"shared"}, {"exclusive"})
