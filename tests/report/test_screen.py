"""What is on the screen when a run ends."""

import os
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from tests.report.samples import KNOWN, UNNAMED, against, failure, report_of, stock
from tqconf.report import screen, summary
from tqconf.report.model import Result
from tqconf.spec.catalog import faults


def printed(report, columns=80, rows=24):
    text = screen.render(report, os.terminal_size((columns, rows)), Path("report/report.html"))
    return f"{text}\n\n{summary.headline(report)}\n$"


def last_screen(report, columns=80, rows=24):
    lines = printed(report, columns, rows).splitlines()
    return "\n".join([row for line in lines for row in textwrap.wrap(line, columns) or [""]][-rows:])


@pytest.mark.parametrize(("columns", "rows"), [(80, 24), (120, 30), (200, 60)])
def test_last_screen_names_every_fault_and_those_with_no_name_first(columns, rows):
    seen = last_screen(stock(), columns, rows).partition("11 faults in 99 cases")[2]

    assert all(name in seen for name in KNOWN + UNNAMED)
    assert max(map(seen.index, UNNAMED)) < min(map(seen.index, KNOWN))


def test_larger_screen_has_all_of_what_users_see():
    seen = " ".join(last_screen(stock(), 120, 40).split())

    assert all(faults()[slug].users_see in seen for slug in KNOWN)


def test_each_fault_is_told_once_with_one_case():
    text = printed(stock())

    for slug in KNOWN:
        (paragraph,) = [part for part in text.split("\n\n") if part.startswith(f"{slug}  (9 cases)")]
        fault = faults()[slug]
        assert all(fact in paragraph for fact in (fault.users_see, "reached with:", fault.workaround, fault.link))
        assert f"patch:        tqconf patch {slug}" in paragraph
    assert text.count("tqconf patch") == len(KNOWN)
    assert text.count("suites/") == len(KNOWN + UNNAMED)


def test_more_faults_than_rows_are_counted():
    report = report_of([failure(f"ENG-12 symptom-{index}") for index in range(50)])

    assert "and 35 more, above" in last_screen(report)


def test_expected_faults_leave_room_for_what_made_the_run_fail():
    old = stock()
    old.results.append(Result("suites/kernels/test_x.py::test_gone", "KER-7", "passed"))

    seen = last_screen(against(stock(), old))

    assert "WORSE  missing" in seen
    assert all(slug in seen.partition("as before:")[2] for slug in KNOWN)


def test_new_fault_is_marked():
    old = replace(stock(), results=[result for result in stock().results if result.fault != "odd-head-size"])

    assert "  odd-head-size (new)  The server dies" in last_screen(against(stock(), old))
