"""Turn each case's end into a Result, in the process that ran it."""

import math
from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import pytest

from tqconf.core.errors import HarnessError, Refused, Violation, describe
from tqconf.core.measurements import Notes, take_notes
from tqconf.core.redaction import redact
from tqconf.plugin.markers import requirement_of
from tqconf.plugin.state import Run
from tqconf.report.model import Result
from tqconf.spec.catalog import known_fault, requirements


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def result_of(case: str, requirement: str, error: BaseException | None, notes: Notes, seconds: float) -> Result:
    """Return a case's result. Only a Violation or a refusal counts against the subject; other exceptions are ours."""
    facts = {name: redact(value) for name, value in notes.facts.items()}
    result = Result(case, requirement, "passed", facts=facts, speeds=notes.speeds, series=notes.series)
    result.seconds = round(seconds, 2)
    result.message = str(error or "")
    result.measured, result.limit = _finite(notes.measured), _finite(notes.limit)
    match error:
        case Violation():
            result.outcome = "failed"
            result.symptom = error.symptom
            result.fault = error.fault
            result.measured, result.limit = _finite(error.measured), _finite(error.limit)
        case Refused():
            result.outcome = "unsupported" if requirements()[requirement].optional else "failed"
            result.symptom = "refused"
        case pytest.skip.Exception():
            result.outcome = "skipped"
        case BaseException():
            result.outcome = "error"
            result.message = str(error) if isinstance(error, HarnessError) else describe(error)
    if result.outcome == "failed" and not result.fault:
        result.fault = known_fault(requirement, str(result.symptom), result.message)
    result.message = redact(result.message)
    return result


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
        baseline = self._run.baseline
        gpu = self._run.target.gpu
        worse = baseline and baseline.how_worse(result, item.config.getoption("tq_seed"), gpu.name if gpu else "")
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
            report.longrepr = redact(str(report.longrepr))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        outcome = getattr(report, "tqconf_result", {}).get("outcome", "")
        return {"error": ("error", "E", "ERROR"), "unsupported": ("unsupported", "u", "UNSUPPORTED")}.get(outcome)
