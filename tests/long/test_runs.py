"""Runs without vLLM that are too long for `make test`."""

import shlex

import pytest

from tests import llama
from tests.plugin.test_verdict import SLOT_SIZES, planted
from tests.support import ROOT, Ran, outcomes

pytestmark = pytest.mark.verdicts


def test_failure_is_the_same_under_xdist_and_its_rerun_line_works(tmp_path):
    alone = Ran(tmp_path, planted("WrongSize"), "-k", "slot_size or bandwidth")
    report = alone.report
    spread = Ran(tmp_path, planted("WrongSize"), "-k", "slot_size or bandwidth", "-n", "2")

    assert (alone.status, spread.status) == (1, 1)
    assert spread.report["scope"] == report["scope"]
    assert [r | {"seconds": 0} for r in spread.report["results"]] == [r | {"seconds": 0} for r in report["results"]]
    rerun = Ran(tmp_path, *shlex.split(alone.output.partition("rerun:")[2].splitlines()[0])[2:])
    assert [result["outcome"] for result in rerun.report["results"]] == ["failed"]


def test_example_of_own_kernels_passes_the_kernel_layer(tmp_path):
    ran = Ran(tmp_path, "--tq-subject=torch_kernels:TorchKernels", cwd=ROOT / "examples")

    assert ran.status == 0, ran.output
    assert {r["requirement"] for r in ran.report["results"] if r["outcome"] != "passed"} == {"KER-14", "KER-15"}
    assert "the subject has only kernels" in ran.output


def test_draft_model_with_an_older_builds_flags_passes(tmp_path):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 100 -np 1 -md some.gguf --draft-max 4 -td 1")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "drafts")

    assert (outcomes(ran.report, "E2E-3"), outcomes(ran.report, "E2E-20")) == ({"passed"}, {"passed"}), ran.output


def test_segfault_hang_and_exit_each_fail_one_case_among_several_workers(tmp_path):
    ran = Ran(tmp_path, planted("EndsItsProcess"), SLOT_SIZES, "--tq-timeout=4", "-n", "2")

    assert [result["symptom"] for result in ran.report["results"]] == ["crash", "hang", "crash", None], ran.output
