"""A first run with a real llama-server, behind a wrapper that stands for the download."""

from statistics import median

import pytest

from tests import llama, scripted_gpus
from tests.plugin.test_serving import boots, shipped_recipe_on_a_stand_in
from tests.support import Ran, outcomes
from tqconf.spec.floors import SpeedFloor, record_floors

pytestmark = pytest.mark.servers

TIMEOUT = 4


def recipe(folder, first, flags, model="dense-canary"):
    wrapper = folder / "fetch-then-llama-server"
    wrapper.write_text(f'#!/bin/sh\ncase "$*" in *--help*) ;; *) {first};; esac\nexec {llama.llama_server()} "$@"\n')
    wrapper.chmod(0o755)
    (folder / "recipe.sh").write_text(f"{wrapper} -m {model} -t 1 {llama.QUANTIZED} {flags}\n")
    return folder / "recipe.sh"


@pytest.mark.parametrize(
    "download",
    [
        f"sleep {5 * TIMEOUT}",
        f"for part in $(seq {12 * TIMEOUT}); do head -c 2000000 /dev/zero >> ../weights; sleep 1; done",
    ],
    ids=["unseen", "longer-than-a-boot-may-take"],
)
def test_server_that_first_downloads_passes(tmp_path, download):
    limits = [f"--tq-timeout={TIMEOUT}", f"--tq-boot-timeout={8 * TIMEOUT}"]

    ran = Ran(tmp_path, f"--tq-recipe={recipe(tmp_path, download, '-c 200')}", *limits, "-k", "first_and_last")

    assert (ran.status, boots(ran)) == (0, ["tested"]), ran.output
    assert "MB downloaded or written" in ran.output or "weights" not in download


def test_boot_that_only_talks_is_the_builds_fault_after_its_second_try(tmp_path):
    talks = 'case "$*" in *q4_0*) while echo waiting; do sleep 1; done;; esac'

    ran = Ran(
        tmp_path, f"--tq-recipe={recipe(tmp_path, talks, '-c 200')}", "--tq-boot-timeout=15", "-k", "first_and_last"
    )

    assert (ran.status, boots(ran)) == (1, ["tested", "control", "tested"]), ran.output
    assert "the 15 s of --tq-boot-timeout" in ran.report["results"][0]["message"]


@pytest.mark.parametrize(("flags", "symptom", "series"), [("", None, 1), ("--slow-when-quantized", "too-slow", 2)])
def test_control_boots_once_for_each_series_of_all_speed_cases(tmp_path, flags, symptom, series):
    ran = Ran(tmp_path, f"--tq-recipe={shipped_recipe_on_a_stand_in(tmp_path, flags)}")

    speeds = [result for result in ran.report["results"] if result["requirement"] == "E2E-4"]
    assert boots(ran) == ["tested", *series * ["control", "tested"]], ran.output
    assert [result["symptom"] for result in speeds] == [symptom] * 4, ran.output
    assert [result["facts"]["workload"] for result in speeds] == ["shallow x1", "deep x1", "shallow x2", "shallow x4"]
    assert {len(rates) for result in speeds for rates in result["series"].values()} == {20 * series}


@pytest.mark.parametrize(
    ("mode", "flags", "symptom"),
    [("PIECEWISE", "", None), ("NONE", "", None), ("PIECEWISE", "--slow-when-quantized", "too-slow")],
)
def test_giving_up_full_graphs_is_a_cost_and_hides_no_other_slowness(tmp_path, mode, flags, symptom):
    file = shipped_recipe_on_a_stand_in(tmp_path, f"--gives-up-graphs={mode} {flags}")

    ran = Ran(tmp_path, f"--tq-recipe={file}", "-k", "decode_speed and shallow and 1]")

    (result,) = ran.report["results"]
    assert result["symptom"] == symptom, ran.output
    assert f"the server chose -cc.cudagraph_mode={mode}, and has 0." in ran.output
    assert min(result["series"]["control"]) > 2 * median(result["series"]["control with the same fallback"])


def test_control_that_gives_up_full_graphs_too_boots_once_for_all_speed_cases(tmp_path):
    file = shipped_recipe_on_a_stand_in(tmp_path, "--gives-up-graphs=NONE")

    ran = Ran(tmp_path, f"--tq-recipe={file}", "-k", "decode_speed")

    assert outcomes(ran.report) == {"passed"}, ran.output
    assert len(boots(ran)) == 6, ran.output  # the server three times, its control twice, and the other control once


def test_giving_up_full_graphs_is_not_judged_where_no_control_boots_without_them(tmp_path):
    file = shipped_recipe_on_a_stand_in(tmp_path, "--gives-up-graphs=NONE --needs-full-graphs")

    ran = Ran(tmp_path, f"--tq-recipe={file}", "-k", "decode_speed and shallow and 1]")

    (result,) = ran.report["results"]
    assert ran.report["verdict"] == "incomplete", ran.output
    assert result["facts"]["fallback"].endswith("a control with that setting does not boot")


@pytest.mark.parametrize(("floor", "control_misses"), [(5000, True), (600, False)])
def test_missed_floor_says_whether_the_control_misses_it_too(tmp_path, floor, control_misses):
    """The stand-in decodes about 300 tokens/s, and its control 1,200."""
    file = shipped_recipe_on_a_stand_in(tmp_path, "--gives-up-graphs=NONE")
    own = SpeedFloor(card="unknown", recipe="recipe", workload="shallow x1", tokens_per_second=floor, source="made up")
    record_floors(tmp_path / "floors.toml", [own])

    ran = Ran(tmp_path, f"--tq-recipe={file}", "--tq-floors=floors.toml", "-k", "decode_speed and shallow and 1]")

    (result,) = ran.report["results"]
    assert (result["symptom"], result["limit"]) == ("too-slow", floor), ran.output
    assert ("the cause may be this machine" in result["message"]) == control_misses


def test_speed_on_a_gpu_that_another_process_loads_is_not_judged(tmp_path):
    file = shipped_recipe_on_a_stand_in(tmp_path, "--slow-when-quantized")
    variables = scripted_gpus.variables([scripted_gpus.RTX_5090._replace(busy_percent=97)]) | {
        "CUDA_VISIBLE_DEVICES": "0"
    }

    ran = Ran(tmp_path, f"--tq-recipe={file}", "-k", "decode_speed and shallow and 1]", **variables)

    (result,) = ran.report["results"]
    assert (ran.status, result["outcome"], result["speeds"]) == (3, "error", {}), ran.output
    assert "another process keeps NVIDIA GeForce RTX 5090 97% busy" in result["message"]


def test_trained_model_reaches_a_verdict_in_at_most_five_boots(tmp_path):
    """The model is not there when the run starts, so its size is unknown, and the two servers take turns."""
    model = tmp_path / "model.gguf"
    file = recipe(tmp_path, f"ln -sf {llama.trained_model()} {model}", "-c 300", model)
    one_timed_workload = "not (steady or deep or (decode_speed and (2] or 4])))"  # the test above has them all

    ran = Ran(tmp_path, f"--tq-recipe={file}", "-k", one_timed_workload)

    assert "room for 1 of 2 servers" in ran.output
    assert boots(ran) == ["tested", "control", "tested", "control", "tested"][: len(boots(ran))], ran.output
    assert outcomes(ran.report, "E2E-5") == outcomes(ran.report, "E2E-11") == {"passed"}, ran.output
    assert outcomes(ran.report, "E2E-4") == {"passed"}, ran.output
    assert any("not TurboQuant's fault" in result["message"] for result in ran.report["results"]), ran.output


def test_subject_is_not_run_without_its_assert_statements(tmp_path):
    ran = Ran(tmp_path, "--tq-subject=reference", "--pdb", "suites/kernels/test_format.py", PYTHONOPTIMIZE="1")

    assert (ran.status, ran.report["verdict"]) == (3, "incomplete")
    assert "unset PYTHONOPTIMIZE" in ran.output


def test_canary_has_the_same_outcomes_where_only_one_server_fits(tmp_path):
    """The GPU is scripted, and llama-server runs on the CPU."""
    arguments = [f"--tq-recipe={llama.recipe(tmp_path, f'{llama.QUANTIZED} {llama.NGRAM} -c 200')}"]
    arguments += ["-m", "not throughput", "suites/e2e/test_active.py", "suites/e2e/test_canary.py"]
    results = []
    for free_mib in (81000, 6000):
        gpu = scripted_gpus.variables([scripted_gpus.H100._replace(free_mib=free_mib)])
        ran = Ran(tmp_path, *arguments, CUDA_VISIBLE_DEVICES="0", **gpu)
        results.append({result["id"]: (result["outcome"], result["measured"]) for result in ran.report["results"]})

    assert "room for 1 of 2 servers" in ran.output
    assert (outcomes(ran.report), boots(ran)) == ({"passed"}, ["tested", "control", "tested"]), ran.output
    assert results[0] == results[1]
