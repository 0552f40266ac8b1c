"""A report is of exactly this run."""

import json
import sys

import pytest

from tests.plugin.test_verdict import SLOT_SIZES, planted
from tests.support import ROOT, Ran, outcomes, tqconf

pytestmark = pytest.mark.verdicts

EARLIER = ("report.json", "report.md", "report.html", "logs/1-server.log")
TWO_FILES = "suites/kernels/test_memory.py", "suites/kernels/test_distortion.py"


def leave_a_pass(folder):
    for name in EARLIER:
        (folder / "report" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "report" / name).write_text('{"verdict": "pass"}')


def passes_left(folder):
    return [file.name for file in (folder / "report").rglob("*.*") if '"verdict": "pass"' in file.read_text()]


def test_cases_that_last_failed_drops_are_counted(tmp_path):
    (cache := tmp_path / "cache" / "v" / "cache").mkdir(parents=True)
    case = "suites/kernels/test_distortion.py::test_distortion_of_gaussian_vectors[preset=k8v4]"
    (cache / "lastfailed").write_text(json.dumps({case: True}))

    ran = Ran(tmp_path, planted("AllNan"), "-m", "kernels", "--lf", "-o", f"cache_dir={tmp_path}/cache")

    scope = ran.report["scope"]
    assert [result["id"] for result in ran.report["results"]] == [case]
    assert "suites/kernels/test_decode.py::test_flat_softmax_in_many_heads" in scope["not_selected"]
    assert (scope["deselected"] > 100, scope["selection"]) == (True, "-m kernels --lf")
    assert ran.output.splitlines()[-1].endswith(f"{scope['deselected']} more were dropped by --lf")


def test_cases_of_an_ignored_file_are_counted(tmp_path):
    ran = Ran(tmp_path, planted("AllNan"), "suites/kernels", "-k", "slot_size", "--ignore-glob=*test_decode.py")
    whole = Ran(tmp_path / "report", planted("AllNan"), "suites/kernels", "-k", "slot_size", "--setup-plan")

    assert sorted(ran.report["scope"]["not_selected"]) == sorted(whole.report["scope"]["not_selected"])
    assert "dropped by --ignore-glob" in ran.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["--no-such-option"], {}),
        (["--maxfail=many"], {}),
        (["-m", "sm_120"], {}),
        (["--tq-recipe=no-such-file"], {}),
        ([], {"PYTEST_ADDOPTS": "--co"}),
    ],
)
def test_no_earlier_pass_survives_bad_usage(tmp_path, arguments, variables):
    leave_a_pass(tmp_path)

    assert (Ran(tmp_path, *arguments, **variables).status, passes_left(tmp_path)) == (2, [])


def test_no_earlier_pass_survives_bad_usage_of_pytest_in_the_checkout(tmp_path):
    leave_a_pass(tmp_path)

    ran = Ran(tmp_path, "--no-such-option", command=[sys.executable, "-m", "pytest"], cwd=ROOT)

    assert (ran.status > 0, passes_left(tmp_path)) == (True, [])


def test_no_earlier_pass_survives_a_full_disk(tmp_path):
    leave_a_pass(tmp_path)
    no_room = ["sh", "-c", 'trap "" XFSZ; ulimit -f 1; exec "$@"', "sh", sys.executable, "-m", "tqconf", "run"]

    ran = Ran(tmp_path, "--tq-subject=reference", SLOT_SIZES, command=no_room)

    assert (ran.status, passes_left(tmp_path), "cannot write" in ran.output) == (2, [], True)


def test_report_that_is_the_baseline_is_not_removed(tmp_path):
    leave_a_pass(tmp_path)

    assert Ran(tmp_path, "--tq-baseline=report").status == 2
    assert "report.json" in passes_left(tmp_path)


@pytest.fixture(scope="module")
def wrong_size(tmp_path_factory):
    """A report and an expectations file in which one of four cases fails."""
    folder = tmp_path_factory.mktemp("baseline")
    Ran(folder, planted("WrongSize"), SLOT_SIZES)
    assert tqconf("baseline", folder / "report", "-o", folder / "expectations.toml").returncode == 0
    return folder


@pytest.mark.parametrize("name", ["report", "expectations.toml"])
@pytest.mark.parametrize(
    ("arguments", "difference"),
    [
        (["--tq-subject=reference"], "WrongSize, where this run has reference"),
        ([planted("WrongSize"), "-m", "sm86", "--tq-device=cpu"], "the baseline has sm120, where this run has sm86"),
    ],
)
def test_baseline_of_another_subject_or_target_gives_no_pass(tmp_path, wrong_size, name, arguments, difference):
    ran = Ran(tmp_path, SLOT_SIZES, f"--tq-baseline={wrong_size / name}", *arguments)

    assert (ran.status, difference in ran.output, "FIXED" in ran.output) == (3, True, False)


def test_first_releases_baseline_for_vllm_gives_the_reference_no_pass(tmp_path):
    (tmp_path / "old.toml").write_text('schema = 1\nleft_out = ["serving with vLLM needs a GPU"]\n')

    ran = Ran(tmp_path, "--tq-subject=reference", SLOT_SIZES, "--tq-baseline=old.toml")

    assert (ran.status, "the baseline has vllm, where this run has reference" in ran.output) == (3, True)


def test_baseline_that_expects_every_failure_gives_no_pass(tmp_path, wrong_size):
    ran = Ran(tmp_path, planted("WrongSize"), f"{SLOT_SIZES}[preset=k8v4]", f"--tq-baseline={wrong_size / 'report'}")

    assert (ran.status, "No case passed" in ran.output) == (3, True)


def test_baseline_that_matches_nothing_gives_no_pass(tmp_path):
    (tmp_path / "other.toml").write_text(f'[cases]\n"{SLOT_SIZES}[preset=other]" = {{fails = "slot-size"}}\n')

    ran = Ran(tmp_path, planted("AllNan"), SLOT_SIZES, "--tq-baseline=other.toml")

    assert (ran.status, outcomes(ran.report), "No entry of other.toml" in ran.output) == (3, {"passed"}, True)


@pytest.mark.parametrize(
    "text",
    [
        "[ratios.sm86]\nover_control = 0.9",
        '[[speeds]]\ncard = "unknown"\nrecipe = "another"\nworkload = "shallow x1"\ntokens_per_second = 9',
        '[[speeds]]\ncard = "unknown"\nrecipe = "hybrid+4bit_nc"\nworkload = "shalow x1"\ntokens_per_second = 9',
    ],
)
def test_floors_that_match_nothing_give_no_pass(tmp_path, text):
    (tmp_path / "floors.toml").write_text(text)

    ran = Ran(tmp_path, "--tq-subject=reference", SLOT_SIZES, "--tq-floors=floors.toml")

    assert (ran.status, "No entry of --tq-floors is for this run" in ran.output) == (3, True)
