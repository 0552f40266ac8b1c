"""`tqconf check`, as far as it needs no build. tests/long/test_check.py has its verdicts."""

import json
import os
from pathlib import Path

import pytest

from tests import llama
from tests.support import ROOT
from tqconf.cli import main
from tqconf.deploy.judging import VariantResults
from tqconf.report.files import read_report
from tqconf.report.model import NOT_JUDGED, Report, Result, Scope

LAUNCH = ROOT / "tests" / "launch"


@pytest.mark.parametrize(
    ("file", "status", "words"),
    [
        ("branching-script.sh", 2, "line"),
        ("duplicate-key.yaml", 2, "flags"),
        ("compose.yml", 3, "The file runs the image vllm/vllm-openai:nightly"),
        ("deployment.yaml", 3, "HAMi's CUDA_DEVICE_MEMORY_LIMIT_0"),
        ("secrets.sh", 3, "run-in-image.sh vllm/vllm-openai check"),
    ],
)
def test_file_that_cannot_be_checked_here(capsys, file, status, words):
    assert main(["check", str(LAUNCH / file)]) == status

    output = "".join(capsys.readouterr())
    assert words in output
    assert "PLANT" not in output


def test_every_format_has_the_terminals_answer_and_the_users_command(capsys, tmp_path):
    assert (
        main(["check", str(LAUNCH / "compose.yml"), "--", f"--tq-report={tmp_path}", f"--junitxml={tmp_path}/j.xml"])
        == 3
    )

    headline = capsys.readouterr().out.strip().splitlines()[0]
    stored = json.loads((tmp_path / "report.json").read_text())
    assert headline.startswith("COULD NOT TELL: compose.yml")
    assert (stored["verdict"], read_report(tmp_path).verdict) == ("incomplete", "incomplete")
    assert "example/qwen3.6-27b-autoround-int4" in stored["subject"]["command"]
    assert 'errors="0"' not in (tmp_path / "j.xml").read_text()
    for page in ("report.md", "report.html"):
        assert headline in (tmp_path / page).read_text()
        assert "vllm/vllm-openai:nightly" in (tmp_path / page).read_text()


@pytest.mark.parametrize("option", ["--tq-baseline=a", "--tq-deployment=b", "--tq-change=c", "--tq-assume-quantized"])
def test_option_that_would_change_the_question_is_refused(capsys, option):
    assert main(["check", str(LAUNCH / "mtp-defaults.sh"), "--", option]) == 2
    assert option.partition("=")[0] in capsys.readouterr().err


def test_flags_of_a_fork_are_not_judged_on_another_llama_server(capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(llama.llama_server()).parent), prepend=os.pathsep)

    assert main(["check", str(LAUNCH / "fork-flag.sh")]) == 3
    assert "the installed llama-server has no -ct" in capsys.readouterr().out


def test_variant_mends_only_if_its_cases_ran_and_the_failing_ones_were_judged():
    outcomes = {
        "a": ("passed",),
        "b": ("failed",),
        "c": ("error",),
        "d": ("unsupported",),
        "e": ("error", None, NOT_JUDGED),
    }
    results = [Result(f"x::y[{name}]", "ENG-2", *outcome, variant=name) for name, outcome in outcomes.items()]
    results += [Result("x::z", "E2E-2", "passed", variant=name) for name in "ce"]
    report = Report({}, Scope(None, True, "", 0, []), {}, results)

    def mending(failing):
        return [name for name in "abcdef" if VariantResults.of(report, name).mends({failing})]

    assert (mending("x::y"), mending("x::z")) == (["a"], ["a", "e"])
