"""What a run says, and how it exits."""

import signal
import sys

import pytest

from tests.report.samples import parsed
from tests.support import ROOT, Ran, outcomes

SLOT_SIZES = "suites/kernels/test_format.py::test_slot_size"


def planted(name):
    return f"--tq-subject=tests.planted_kernels:{name}"


def test_emulated_pass_says_so_everywhere(tmp_path):
    ran = Ran(
        tmp_path, "-m", "sm120", "--tq-device", "cpu", "--tq-subject", "reference", "-k", "slot_size or bandwidth"
    )

    assert ran.status == 0, ran.output
    assert ran.output.splitlines()[-1] == "PASS: reference for sm120, emulated on the CPU: 4 passed"
    assert "left out: 4 in kernels: needs a GPU" in ran.output
    assert "emulated" in ran.markdown
    report = ran.report
    assert (report["schema"], report["verdict"], report["subject"]["name"]) == (1, "pass", "reference")
    assert (report["scope"]["target"], report["scope"]["emulated"]) == ("sm120", True)
    assert report["results"][0] | {"facts": None, "seconds": None} == {
        "id": f"{SLOT_SIZES}[preset=k8v4]",
        "requirement": "KER-1",
        "outcome": "passed",
        "fault": None,
        "symptom": None,
        "message": "",
        "measured": 100,
        "limit": 100,
        "facts": None,
        "seconds": None,
        "speeds": {},
        "series": {},
        "variant": None,
        "signature": "",
    }


def test_refusal_fails_unless_the_requirement_is_optional(tmp_path):
    ran = Ran(tmp_path, planted("Refuses"), "-k", "slot_size or scoring_option")

    assert (outcomes(ran.report, "KER-1"), outcomes(ran.report, "KER-14")) == ({"failed"}, {"unsupported"})


def test_only_refusals_are_no_pass(tmp_path):
    assert Ran(tmp_path, planted("Refuses"), "-k", "scoring_option").status == 3


def test_problem_of_the_machine_is_an_error_and_never_a_pass(tmp_path):
    ran = Ran(tmp_path, planted("LacksALibrary"), SLOT_SIZES)

    assert (ran.status, outcomes(ran.report)) == (3, {"passed", "error"})
    assert "a_library_that_is_not_installed" in ran.output


@pytest.mark.parametrize(
    ("whom", "how", "status"),
    [("run", signal.SIGKILL, -signal.SIGKILL), ("run", signal.SIGTERM, 3), ("worker", signal.SIGKILL, 3)],
)
def test_killed_run_leaves_no_earlier_verdict(tmp_path, whom, how, status):
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / "report.json").write_text('{"verdict": "pass"}')

    ran = Ran(tmp_path, planted("Dies"), SLOT_SIZES, WHOM=whom, SIGNAL=str(int(how)))

    assert (ran.status, ran.report["verdict"]) == (status, "incomplete")


def test_second_request_to_end_lets_the_run_write_its_report(tmp_path):
    """A Ctrl-C reaches a command and the run that it started, and the command then ends that run too."""
    ran = Ran(tmp_path, planted("EndsTheRunTwice"), SLOT_SIZES)

    assert (ran.status, outcomes(ran.report)) == (3, {"passed", "skipped"})
    assert "Traceback" not in ran.output


def test_subjects_words_stay_text_and_lose_their_secrets(tmp_path):
    ran = Ran(tmp_path, planted("Talkative"), SLOT_SIZES, HF_TOKEN="hf_0123456789")

    for text in (ran.output, ran.markdown, str(ran.report)):
        assert "<img src=x>" in text
        assert not any(secret in text for secret in ("hf_0123456789", "hunter2", "\x1b[31m"))
    assert "<img" not in parsed(ran.markdown)


def test_nothing_ran_is_no_pass(tmp_path):
    ran = Ran(tmp_path, "--tq-subject=reference", "-k", "no_such_case")

    assert (ran.status, ran.report["verdict"]) == (3, "incomplete")
    assert "nothing ran" in ran.output


def test_missing_vllm_is_not_replaced_by_the_reference(tmp_path):
    hidden = "import sys; sys.modules['vllm'] = None; from tqconf.cli import main; sys.exit(main())"

    ran = Ran(tmp_path, "-m", "sm120", "--tq-device=cpu", command=[sys.executable, "-c", hidden, "run"])

    assert (ran.status, ran.report["verdict"]) == (3, "incomplete")
    assert "vLLM is not installed" in ran.output


def test_vllm_that_fails_to_import_is_an_error(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("raise RuntimeError('built for another torch')")

    ran = Ran(tmp_path, SLOT_SIZES)

    assert (ran.status, ran.report["subject"]["name"], outcomes(ran.report)) == (3, "vllm", {"error"})
    assert "built for another torch" in ran.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-m", "sm86 or sm120"], "one target"),
        (["-m", "not sm86"], "cannot be negated"),
        (["-m", "sm_120"], "no marker 'sm_120'"),
        (["-m", "sm120 and"], "join markers"),
        (["-k", "preset=k8v4"], "give the value alone"),
        (["--tq-subject=llama"], "choose auto, reference"),
        (["--tq-device=gpu"], "choose auto, cpu"),
        (["--tq-report=/dev/null/x"], "cannot write"),
        (["--no-such-option"], "unrecognized"),
        (["--tq-server=http://127.0.0.1:1", "--tq-recipe=x"], "either --tq-server or --tq-recipe"),
        (["--tq-server=ftp://x"], "not a server's URL"),
        (["--tq-baseline=report/report.json"], "would overwrite the baseline"),
        (["tests"], "not a conformance case"),
        (["suites/kernels/test_nothing.py"], "not found"),
    ],
)
def test_bad_usage(tmp_path, arguments, cause):
    ran = Ran(tmp_path, *arguments)

    assert ran.status == 2
    assert cause in ran.output
    assert "Traceback" not in ran.output


def test_pytest_in_the_checkout_stops_without_the_card_and_without_importing_torch(tmp_path):
    ran = Ran(tmp_path, "-m", "sm120", command=[sys.executable, "-X", "importtime", "-m", "pytest"], cwd=ROOT)

    assert (ran.status, ran.report["verdict"]) == (3, "incomplete")
    assert "needs an sm_120 GPU" in ran.output
    assert "tqconf run -m sm120 --tq-device=cpu" in ran.output
    assert " torch\n" not in ran.output


def test_forks_own_pytest_configuration_is_ignored(tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('loaded')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")

    assert Ran(tmp_path, "--tq-subject=reference", SLOT_SIZES).status == 0
