"""The run outlives its subject, and blames by where things happened."""

import shutil

from tests.plugin.test_verdict import SLOT_SIZES, planted
from tests.support import ROOT, Ran, outcomes


def test_segfault_hang_and_exit_each_fail_one_case(tmp_path):
    ran = Ran(tmp_path, planted("EndsItsProcess"), SLOT_SIZES, "--tq-timeout=4")

    segfault, hang, exits, healthy = ran.report["results"]
    assert (ran.status, ran.report["verdict"], healthy["outcome"]) == (1, "fail", "passed"), ran.output
    assert [result["symptom"] for result in (segfault, hang, exits)] == ["crash", "hang", "crash"]
    assert "SIGSEGV" in segfault["message"]
    assert "in segfault" in segfault["message"]
    assert "in hang_in_native_code" in hang["message"]
    assert "exited with status 0" in exits["message"]
    assert "\nFAIL: " in ran.output


def test_subject_that_exits_when_it_is_imported_gets_no_pass(tmp_path):
    (tmp_path / "leaves.py").write_text("import os\nos._exit(0)\n")

    ran = Ran(tmp_path, "--tq-subject=leaves:Kernels", SLOT_SIZES)

    assert (ran.status, ran.report["verdict"]) == (3, "incomplete")
    assert "exited with status 0" in ran.report["problems"][0]


def test_subjects_exception_is_its_own_whatever_its_words_and_its_folder(tmp_path):
    (folder := tmp_path / "torch" / "mine").mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "planted_kernels.py", folder / "kernels.py")

    ran = Ran(tmp_path, "--tq-subject=kernels:Raises", SLOT_SIZES, cwd=folder)

    assert [result["outcome"] for result in ran.report["results"]] == ["failed"] * 3 + ["passed"], ran.output
    assert "'NoneType'" in ran.report["results"][1]["message"]
    assert "(at kernels.py:" in ran.output


def test_old_driver_is_the_machines_fault_and_a_missing_kernel_the_builds(tmp_path):
    ran = Ran(tmp_path, planted("MeetsAnOldDriver"), SLOT_SIZES)

    assert [result["outcome"] for result in ran.report["results"]] == ["error", "failed", "passed", "passed"]
    assert "update the driver" in ran.report["results"][0]["message"]


def test_crash_in_the_compiling_process_fails_its_case(tmp_path):
    ran = Ran(tmp_path, planted("EndsItsProcess"), "suites/kernels/test_architecture.py", "-k", "k8v4 and 128")

    assert outcomes(ran.report) == {"failed"}
    assert "the subject was ended by SIGSEGV" in ran.output


def test_secrets_reach_no_output_even_where_a_text_is_cut(tmp_path):
    options = f"--junitxml={tmp_path}/report/junit.xml", "-o", "junit_logging=all", "--tb=long", "-rA"

    ran = Ran(tmp_path, planted("Prints"), f"{SLOT_SIZES}[preset=k8v4]", *options, MY_TOKEN="PLANTED-3-and-some-more")

    texts = [ran.output, *(file.read_text() for file in ran.folder.iterdir())]
    assert (ran.status, len(texts)) == (1, 5)
    assert "Authorization" in (ran.folder / "junit.xml").read_text()
    assert not any(secret in text for text in texts for secret in ("xPLANT", "r PLANTED-1", ": 'PLANTED-2"))
