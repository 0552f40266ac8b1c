"""`report.md`, as a Markdown parser reads it, and the job summary."""

import os
import re
import subprocess
from dataclasses import replace
from itertools import cycle

import pytest
import yaml

from tests.report.samples import KNOWN, MARKUP, UNNAMED, against, failure, parsed, report_of, saying, stock
from tests.support import ROOT
from tqconf.report import markdown
from tqconf.report.files import write_report
from tqconf.report.model import Result
from tqconf.spec.catalog import faults, requirements

LIMIT = 65_536


def tags(text):
    return re.findall(r"</?[\w!]+", parsed(text))


def test_opening_has_every_fault_and_the_cases_are_folded_beneath():
    text = markdown.render(stock())
    opening, _, folded = parsed(text).partition("<details>")

    assert all(f"`{name}`" in text[:600] for name in KNOWN + UNNAMED)
    for fault in (faults()[slug] for slug in KNOWN):
        assert all(fact in opening for fact in (fault.users_see, fault.workaround, f'href="{fault.link}"'))
        assert f"<code>tqconf patch {fault.slug}</code>" in opening
    assert "speculative decoding and full CUDA graphs" in opening
    assert "suites/" not in opening
    assert all(result.id in folded for result in stock().failures())
    assert "Left out" not in text


def test_faults_are_marked_against_the_baseline():
    report = against(report_of([failure(KNOWN[0]), failure(KNOWN[1])]), report_of([failure(KNOWN[0])]))

    rows = re.findall(r"(?m)^- \*\*\[`(\S+)`\S+ \((.*?), 1 case", markdown.render(report))

    assert rows == [(KNOWN[1], "new"), (KNOWN[0], "as before")]


def test_subjects_words_add_no_markup():
    hostile, harmless = (markdown.render(saying(text)) for text in (MARKUP, "words"))

    assert tags(hostile) == tags(harmless)
    assert "&lt;script&gt;" in parsed(hostile)


def test_long_run_keeps_each_fault_with_a_case_and_counts_the_cases_left_out():
    report = report_of([failure(cause, index, "wrong " * 100) for cause in KNOWN + UNNAMED for index in range(100)])

    text = markdown.render(report)

    shown = [result for result in report.failures() if f"{result.id}\n" in text]
    assert len(text) <= LIMIT
    assert {result.cause for result in shown} == set(KNOWN + UNNAMED)
    assert f"**Left out, to fit a GitHub comment:** {1100 - len(shown)} failed cases." in text
    assert "## Subject and machine" in text
    assert "## Requirements" in text


def errors(count):
    return [
        Result(f"suites/x::{i}", "KER-7", "error", message=f"{i:0>500}", facts={"a": "b" * 99}) for i in range(count)
    ]


@pytest.mark.parametrize(
    ("report", "told"),
    [
        (report_of([failure(f"ENG-12 symptom-{index}") for index in range(500)]), r"Left out.* \d+ faults"),
        (report_of(errors(500)), r"Left out.* \d+ notices, \d+ observations"),
        (replace(stock(), environment={f"V{i}": "v" * 500 for i in range(500)}), r"Left out.* \d+ facts about"),
        (saying("`" * 70_000), r"\d+ more characters in report.html"),
        (saying("\N{PILE OF POO}" * 70_000), r"\d+ more characters in report.html"),
    ],
    ids=["faults", "errors", "variables", "backticks", "wide characters"],
)
def test_any_run_fits_a_comment_and_says_what_it_left_out(report, told):
    text = markdown.render(report)

    assert len(text.encode()) <= LIMIT
    assert re.search(told, text)
    assert tags(text).count("<details") == tags(text).count("</details")


@pytest.mark.parametrize("character", ["`", "|", "<", "\N{PILE OF POO}", "\ud800"], ids=ascii)
def test_report_that_is_too_long_in_every_part_fits(character):
    texts = [character * 2000 + str(index) for index in range(50)]
    results = []
    for text, requirement in zip(texts, cycle(requirements())):
        facts = {"model": text, "preset": text, "head size": text}
        results += [Result(f"suites/x::a[b={text}]", requirement, "failed", None, text, text, facts=facts)]
        results += [Result(f"suites/x::{text}", requirement, "error", message=text)]
    presets = {requirement: dict.fromkeys(texts, texts[0]) for requirement in requirements()}
    report = report_of(results, left_out={text: text for text in texts}, presets_left_out=presets)
    report = replace(report, subject={"name": texts[0]} | {text: text for text in texts})

    text = markdown.render(report)

    assert len(text.encode(errors="replace")) <= LIMIT
    assert re.search(r"Left out.* \d+ faults, 50 failed cases", text)


def test_secret_is_hidden_before_its_text_is_cut(tmp_path):
    secret = "hf_" + "Zq7" * 12
    starts = (markdown.LONGEST_NAME - 10, markdown.FULL.text_bytes - 10)
    report = replace(stock(), problems=[f"{'.' * start} {secret}" for start in starts])
    report.results += [failure("ENG-2 wrong", message=report.problems[0])]

    write_report(report, tmp_path)

    assert [file.name for file in tmp_path.iterdir() if "hf_Zq7" in file.read_text()] == []


def test_job_summary_is_the_markdown(tmp_path):
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    (script,) = [step["run"] for step in steps if "GITHUB_STEP_SUMMARY" in step.get("run", "")]
    write_report(stock(), tmp_path)
    variables = {"TQCONF_REPORT": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}

    subprocess.run(["bash", "-ec", f"docker() {{ :; }}\n{script}"], env=os.environ | variables, check=True)

    assert (tmp_path / "summary").read_text() == markdown.render(stock())
