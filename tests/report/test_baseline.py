"""What counts as worse, against a report and against an expectations file alike."""

import codecs
import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from tests.support import Ran, tqconf
from tqconf.report import summary
from tqconf.report.expectations import load_baseline, write_expectations
from tqconf.report.files import read_report, write_report
from tqconf.report.model import Report, Result, Scope

RESULTS = {
    "good": Result("suites/kernels/a.py::good", "KER-7", "passed"),
    "known": Result("suites/engine/b.py::known", "ENG-4", "failed", "verify-graph-drops-context", "x", "", 1.8, 0.003),
    "crash": Result("suites/engine/b.py::crash", "ENG-12", "failed", None, "crash", signature="KeyError: N"),
    "alibi": Result("suites/kernels/a.py::alibi", "KER-14", "failed", "softcap-alibi-ignored", "x", "", None, 0.01),
    "refused": Result("suites/kernels/a.py::refused", "KER-14", "unsupported"),
    "fast": Result("suites/e2e/c.py::fast", "E2E-4", "passed", speeds={"tokens/s": 100}),
}


def report(scope=None, **changes):
    """A change of None drops that case."""
    results = [replace(r, **changes.get(name, {})) for name, r in RESULTS.items() if changes.get(name, {}) is not None]
    return Report({"name": "vllm"}, replace(Scope("sm120", False, "", 0, []), **scope or {}), {"gpu": "A"}, results)


@pytest.fixture(params=["report", "expectations"])
def baseline(request, tmp_path):
    write_report(report(), tmp_path)
    return load_baseline(tmp_path) if request.param == "report" else write_expectations(report(), tmp_path / "e.toml")


@pytest.mark.parametrize(
    ("new", "how"),
    [
        (report(), None),
        (report(good={"outcome": "failed"}), "new failure"),
        (report(refused={"outcome": "failed"}), "new failure"),
        (report(known={"fault": None}), "fails differently"),
        (report(known={"measured": 1.81}), None),
        (report(known={"measured": 3}), "fails by more"),
        (report(known={"measured": None}), "fails by more"),
        (report({"seed": 1}, known={"measured": 3}), None),
        (report(crash={"message": "KeyError: 4"}), None),
        (report(crash={"signature": "TypeError: no"}), "fails differently"),
        (report(crash={"fault": "head-size-512"}), None),  # a later release of the suite has a name for it
        (report(crash={"fault": "head-size-512", "signature": "TypeError: no"}), "fails differently"),
        (report(good={"outcome": "unsupported"}), "passed, and is now refused"),
        (report({"left_out": {RESULTS["good"].id: "needs a GPU"}}, good=None), "missing: needs a GPU"),
        (report({"not_selected": [RESULTS["good"].id]}, good=None), None),
        (report({"paths": ["suites/engine"]}, good=None), None),
        (report(fast={"speeds": {"tokens/s": 94}}), None),
        (report(fast={"speeds": {"tokens/s": 80}}), "slower"),
    ],
)
def test_only_what_got_worse_fails(baseline, new, how):
    new = replace(new, baseline=baseline.compare(new))

    assert [change.how[: len(how or "")] for change in new.baseline.worse] == ([how] if how else [])
    assert new.verdict == ("fail" if how else "pass")


def test_error_is_neither_worse_nor_a_pass(baseline):
    new = report(known={"outcome": "error"})

    assert replace(new, baseline=baseline.compare(new)).verdict == "incomplete"


def test_fixes_and_entries_that_match_nothing_are_listed(baseline):
    new = report(known={"outcome": "passed"}, crash=None)

    text = summary.text(replace(new, baseline=baseline.compare(new)))

    assert "FIXED  verify-graph-drops-context\n  known" in text
    assert "that match nothing\n  crash" in text
    assert "alibi" not in text


def test_failure_that_became_a_refusal_is_not_listed_as_working(baseline):
    new = report(alibi={"outcome": "unsupported"})

    text = summary.text(replace(new, baseline=baseline.compare(new)))

    assert "REFUSED, in place of  softcap-alibi-ignored\n  alibi" in text
    assert "FIXED" not in text


def test_update_keeps_comments_and_what_the_report_did_not_run(tmp_path):
    write_expectations(report(), path := tmp_path / "e.toml")
    text = (
        path.read_text()
        .replace("1.8}", "1.8}  # one")
        .replace("inf}", "inf}  # two")
        .replace("[cases]", "[Cases]\n# three")
    )
    path.write_bytes(codecs.BOM_UTF8 + text.replace("fails", "Fails").replace("\n", "\r\n").encode())

    new = write_expectations(report(known={"measured": 2}, alibi={"outcome": "passed"}, crash=None), path)

    assert {case.partition("::")[2]: failure.measured for case, failure in new.failed.items()} == {
        "known": 2,
        "crash": None,
    }
    assert all(f"# {word}" in path.read_text() for word in ("one", "two", "three"))
    assert [file.name for file in tmp_path.iterdir()] == ["e.toml"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:200], "not a whole report.json"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "schema 2"),
        (lambda text: text.replace('"outcome"', '"outcom"'), "results.0.outcome"),
        (lambda text: text + " " * 2**25, "limit of 32 MiB"),
        (lambda text: '[cases]\n"a" = {fail = "x"}', "did you mean fails"),
    ],
)
def test_bad_baseline_gets_one_line(tmp_path, spoil, cause):
    write_report(report(), tmp_path)
    (path := tmp_path / "old").write_text(spoil((tmp_path / "report.json").read_text()))

    ran = Ran(tmp_path, f"--tq-baseline={path}")

    assert (ran.status, len(ran.output.splitlines())) == (2, 1)
    assert cause in ran.output
    assert tqconf("compare", path, tmp_path).returncode == 2


def test_report_opens_whole_and_with_keys_of_a_later_release(tmp_path):
    write_report(report(), tmp_path)
    (tmp_path / "later.json").write_text(json.dumps(json.loads((tmp_path / "report.json").read_text()) | {"new": 1}))

    assert read_report(tmp_path) == read_report(tmp_path / "later.json") == report()


def test_compare_opens_with_the_answer(tmp_path):
    write_report(report(), tmp_path / "old")
    write_report(
        replace(report(known={"outcome": "passed"}, fast={"speeds": {"tokens/s": 110}}), subject={"name": "fork"}),
        tmp_path / "new",
    )

    better, worse, same = (
        tqconf("compare", tmp_path / a, tmp_path / b) for a, b in [("old", "new"), ("new", "old"), ("old", "old")]
    )

    assert (better.returncode, worse.returncode, same.returncode) == (0, 1, 0)
    assert better.stdout.startswith("BETTER: 0 worse, 1 fixed, 2 failing as before; speed +10.0%")
    assert worse.stdout.startswith("WORSE: 1 worse")
    assert same.stdout.startswith("THE SAME")
    assert "name: vllm -> fork" in better.stdout
    assert all(words in same.stdout for words in ("Failing as before: ", "softcap-alibi-ignored", "was for sm120."))


def test_failures_that_a_recipe_can_reach_come_first():
    text = summary.text(report({"recipe": "mine", "ruled_out": ["speculation"]}))

    assert text.index("KER-14") < text.index("of mine can reach") < text.index("ENG-4")


def test_model_output_stays_text_in_both_reports(tmp_path):
    hostile = "<script>alert(1)</script> ``` | `x`"
    write_report(
        report(crash={"message": hostile, "facts": {hostile: hostile}, "id": f"suites/x::{hostile}"}), tmp_path
    )
    tags = []

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)

    Tags().feed((tmp_path / "report.html").read_text())
    assert "script" not in tags
    assert "&lt;script&gt;alert(1)" in (tmp_path / "report.html").read_text()
    assert "````text\n" in (markdown := (tmp_path / "report.md").read_text())
    assert "| ```` <script>alert(1)</script> ``` \\| `x` ```` |" in markdown


def test_update_says_which_regressions_it_accepts(tmp_path):
    write_expectations(report(), path := tmp_path / "e.toml")
    write_report(report(good={"outcome": "failed"}, alibi={"outcome": "passed"}), tmp_path)

    said = tqconf("baseline", tmp_path, "-o", path).stdout

    assert "drops 1 fixed case, and now accepts 1 that got worse.\n  good: new failure\n" in said


@pytest.mark.parametrize(("edited", "words"), [("none", "as installed"), ("a.py, b.py", "with 2 edited files")])
def test_output_names_the_copy_that_was_tested(edited, words):
    tested = replace(report(), subject={"name": "vllm", "path": "/fork/vllm", "edited files": edited})

    assert summary.text(tested).endswith(f"tested: /fork/vllm, {words}")
