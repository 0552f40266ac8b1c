"""The view of a report's faults that all formats share."""

from dataclasses import replace

from tests.report.samples import KNOWN, UNNAMED, against, failure, report_of, stock
from tqconf.report.causes import causes_of, tally
from tqconf.spec.catalog import faults, load_fixture, requirements


def test_failures_with_no_name_come_first():
    causes = causes_of(stock())

    assert [cause.name for cause in causes[:2]] == UNNAMED
    assert {cause.name for cause in causes[2:]} == set(KNOWN)
    assert tally(causes) == "11 faults in 99 cases, 2 with no name"


def test_known_fault_has_its_settings_in_words_and_its_smallest_case_first():
    smallest = replace(failure("ampere-key-clip"), id=f"suites/{faults()['ampere-key-clip'].case}")

    (cause,) = causes_of(report_of([failure("ampere-key-clip"), smallest]))

    assert cause.settings == "the k8v4 preset and a GPU such as sm86"
    assert cause.cases[0] == smallest


def test_failure_with_no_name_has_its_requirement_and_what_its_cases_share():
    cause = causes_of(stock())[0]

    assert requirements()["ENG-12"].must in cause.users_see
    assert cause.settings == "not known; seen with model=qwen3.6-27b"


def test_server_that_does_not_boot_is_one_fault():
    messages = {"E2E-2": "it does not boot (log: 1.log)", "E2E-6": "it does not boot (log: 1.log)", "E2E-8": "it died"}
    served = [
        replace(failure(f"{requirement} crash", message=message), id=f"suites/e2e/test_x.py::test_{requirement}")
        for requirement, message in messages.items()
    ]

    assert {cause.name: len(cause.cases) for cause in causes_of(report_of(served))} == {
        "E2E-2 crash": 2,
        "E2E-8 crash": 1,
    }


def test_fault_that_only_a_log_shows_or_that_a_later_release_named_is_told():
    from_a_log = next(fault for fault in faults().values() if not fault.users_see)
    later = replace(failure("ENG-12 crash"), fault="named-later")

    told = {cause.name: cause.users_see for cause in causes_of(report_of([failure(from_a_log.slug), later]))}

    assert told[from_a_log.slug] == from_a_log.summary
    assert requirements()["ENG-12"].must in told["named-later"]


def test_what_is_new_or_worse_comes_before_what_the_baseline_expects():
    spreads, appears = KNOWN[:2]
    old = report_of([failure(UNNAMED[0]), failure(spreads)])
    new = report_of([failure(UNNAMED[0]), failure(spreads), failure(spreads, 1), failure(appears)])

    causes = causes_of(against(new, old))

    assert [(c.name, c.standing) for c in causes] == [(spreads, "worse"), (appears, "new"), (UNNAMED[0], "as before")]
    assert causes[0].cases[0] == failure(spreads, 1)
    assert tally(causes).endswith("2 new or worse")


def test_fault_that_the_recipes_own_server_showed_is_within_its_reach():
    served = replace(failure(KNOWN[1], 1), id="suites/e2e/test_x.py::test_served")
    report = report_of([failure(KNOWN[0]), failure(KNOWN[1]), served], recipe="mine", ruled_out=["speculation"])

    assert [(cause.name, cause.in_reach) for cause in causes_of(report)] == [(KNOWN[1], True), (KNOWN[0], False)]


def test_every_condition_has_words():
    entries = [*faults().values(), *requirements().values()]

    assert {condition for entry in entries for condition in entry.only_with} <= load_fixture("conditions").keys()
