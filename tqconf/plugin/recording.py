"""Turn each case's end into a Result, in the process that ran it."""

import math
from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import pytest

from tqconf.catalog import known_fault, requirements
from tqconf.checks.limits import Notes, take_notes
from tqconf.outcomes import HarnessError, Refused, Violation, describe
from tqconf.plugin.state import Run, requirement_of
from tqconf.report.model import Outcome, Result
from tqconf.report.secrets import scrub


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def result_of(case: str, requirement: str, error: BaseException | None, notes: Notes, seconds: float) -> Result:
    """Only a Violation or a refusal counts against the subject. Any other exception is the harness's."""
    outcome: Outcome
    symptom, message, measured, limit = None, str(error or ""), notes.measured, notes.limit
    match error:
        case None:
            outcome = "passed"
        case Violation():
            outcome, symptom, measured, limit = "failed", error.symptom, error.measured, error.limit
        case Refused():
            outcome, symptom = "unsupported" if requirements()[requirement].optional else "failed", "refused"
        case pytest.skip.Exception():
            outcome = "skipped"
        case _:
            outcome, message = "error", message if isinstance(error, HarnessError) else describe(error)
    fault = known_fault(requirement, symptom, message) if outcome == "failed" and symptom else None
    fault = getattr(error, "fault", None) or fault
    facts = {name: scrub(value) for name, value in notes.facts.items()}
    return Result(
        case,
        requirement,
        outcome,
        fault,
        symptom,
        scrub(message),
        _finite(measured),
        _finite(limit),
        facts,
        round(seconds, 2),
        notes.speeds,
        notes.series,
    )


class Recorder:
    def __init__(self, run: Run) -> None:
        self._run = run

    def pytest_runtest_logstart(self) -> None:
        take_notes()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.when != "call" and call.excinfo is None:
            return report
        error = call.excinfo.value if call.excinfo else None
        result = result_of(item.nodeid, requirement_of(item), error, take_notes(), call.duration)
        report.tqconf_result = asdict(result)  # xdist carries plain attributes to the controller
        baseline, card = self._run.baseline, self._run.target.card
        worse = baseline and baseline.how_worse(result, item.config.getoption("tq_seed"), card.name if card else "")
        if baseline and not worse and result.outcome == "failed":  # so that -x and JUnit follow the verdict
            report.outcome, report.wasxfail = "skipped", f"as {baseline.name} expects"
            report.longrepr = None
        elif worse and result.outcome != "failed":
            report.outcome, report.longrepr = "failed", f"{result.requirement} {worse}"
        elif result.outcome == "unsupported":
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"unsupported: {result.message}")
        elif report.failed and item.config.getoption("tbstyle") in ("auto", "no"):
            report.longrepr = f"{result.requirement} {result.fault or result.symptom or 'error'}: {result.message}"
        elif report.failed:
            report.longrepr = scrub(str(report.longrepr))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        outcome = getattr(report, "tqconf_result", {}).get("outcome", "")
        return {"error": ("error", "E", "ERROR"), "unsupported": ("unsupported", "u", "UNSUPPORTED")}.get(outcome)
