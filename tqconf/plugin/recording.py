"""Turn each case's end into a Result, and tell pytest of it in the verdict's terms."""

import math
import shutil
import tempfile
import traceback
from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from tqconf.diagnosis.machine import machine_fault_in_message
from tqconf.e2e.logits import NoLogprobs
from tqconf.outcomes.blame import NOT_TURBOQUANT
from tqconf.outcomes.errors import HarnessError, Inconclusive, NotApplicable, Refused, Violation, describe
from tqconf.outcomes.measurements import Notes, take_notes
from tqconf.paths import PACKAGE
from tqconf.plugin.case_folders import is_own
from tqconf.plugin.markers import server_of, variant_of
from tqconf.plugin.state import Run
from tqconf.report.model import NOT_APPLICABLE, NOT_JUDGED, Result
from tqconf.report.signatures import signature_of
from tqconf.spec.catalog import known_fault, requirements

_QUOTE_AN_ERROR = ("crash", "hang", "compile-error", NOT_TURBOQUANT)  # these symptoms' messages do
LEAST_FREE_BYTES = 16 * 2**20


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _full_disk() -> str | None:
    """Say so if the temporary folder is full. llama-server then saves half a slot, and reports success."""
    folder = tempfile.gettempdir()
    disk = shutil.disk_usage(folder)
    if disk.free >= LEAST_FREE_BYTES or not disk.total:  # one in memory may state no size
        return None
    return f"The disk of {folder} is full, which can fail a correct build. Make room, or name another folder in TMPDIR."


def _unless_the_machines(error: BaseException | None) -> BaseException | None:
    """Return a HarnessError in place of a failure or a refusal that the machine may have caused."""
    is_an_error = isinstance(error, Refused) or (isinstance(error, Violation) and error.symptom in _QUOTE_AN_ERROR)
    if is_an_error and (fault := machine_fault_in_message(str(error))):
        return HarnessError(fault)
    if isinstance(error, Violation) and (full := _full_disk()):
        return HarnessError(f"{full} The case ended with: {error}")
    return error


def _as_violation(error: BaseException | None) -> BaseException | None:
    """Let the `assert` of a user's own case fail it. One within the harness stays an error of the harness."""
    if isinstance(error, Violation) or not isinstance(error, (AssertionError, pytest.fail.Exception)):
        return error
    if Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(PACKAGE):
        return error
    return Violation("assertion", str(error) or "an assert of the case failed")


def result_of(run: Run, case: str, error: BaseException | None, notes: Notes, engine: str | None = None) -> Result:
    """Return a case's result. Only a Violation or a refusal counts against the subject; other exceptions are ours."""
    error = _unless_the_machines(error)
    requirement = run.collected.cases[case]
    result = Result(case, requirement, "passed", facts=notes.facts, speeds=notes.speeds, series=notes.series)
    result.message = str(error or "")
    result.measured, result.limit = _finite(notes.measured), _finite(notes.limit)
    match error:
        case Violation():
            result.outcome = "failed"
            result.symptom = error.symptom
            result.fault = error.fault
            result.measured, result.limit = _finite(error.measured), _finite(error.limit)
        case NoLogprobs() if run.assume_quantized:  # the user has said that the engine has no such means
            result.outcome = "unsupported"
            result.symptom = NOT_APPLICABLE
        case NotApplicable():
            result.outcome = "unsupported"
            result.symptom = NOT_APPLICABLE
        case Refused():
            result.outcome = "unsupported" if requirements()[requirement].optional else "failed"
            result.symptom = "refused"
        case Inconclusive():
            result.outcome = "error"
            result.symptom = NOT_JUDGED
        case pytest.skip.Exception():
            result.outcome = "skipped"
        case BaseException():
            result.outcome = "error"
            result.message = str(error) if isinstance(error, HarnessError) else describe(error)
    if result.outcome == "failed":
        result.signature = signature_of(error.signature if isinstance(error, Violation) else result.message)
    if result.outcome == "failed" and not result.fault:
        result.fault = known_fault(requirement, str(result.symptom), result.message, engine or run.target.kind.engine)
    return result


def attach(result: Result, report: pytest.TestReport, run: Run, config: pytest.Config) -> None:
    """Put a result into pytest's report, and make that report's outcome, and so -x and JUnit, follow the verdict."""
    report.__dict__["tqconf_result"] = asdict(result)  # xdist carries plain attributes to the controller
    gpu = run.target.gpu.name if run.target.gpu else ""
    worse = run.baseline and run.baseline.how_worse(result, config.option.tq_seed, gpu)
    if run.baseline and not worse and result.outcome == "failed":
        report.outcome = "skipped"
        report.wasxfail = f"as {run.baseline.name} expects"
        report.longrepr = None
    elif worse and result.outcome != "failed":
        report.outcome = "failed"
        report.longrepr = f"{result.requirement} {worse}"
    elif result.outcome == "unsupported":
        report.outcome = "skipped"
        report.longrepr = report.location[0], 0, f"unsupported: {result.message}"
    elif report.failed and (config.option.tbstyle in ("auto", "no") or isinstance(report.longrepr, str)):
        report.longrepr = f"{result.requirement} {result.fault or result.symptom or 'error'}: {result.message}"


class Recorder:
    def __init__(self, run: Run) -> None:
        self._run = run

    def pytest_runtest_logstart(self) -> None:
        take_notes()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._run.settled:
            self._run.settled.skip_if_settled(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        served: Any = item.funcargs.get("served")
        with served.staying_alive() if served else nullcontext():
            yield

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        report.tqconf_subject = self._run.subject
        if call.when == "call" or call.excinfo:
            server = server_of(item)
            engine = (server.engine and server.engine.owned_by) or "unknown" if server else None
            error = call.excinfo.value if call.excinfo else None
            if call.when == "call" and is_own(item):
                error = _as_violation(error)
            result = result_of(self._run, item.nodeid, error, take_notes(), engine)
            result.variant = variant_of(item)
            result.seconds = round(call.duration, 2)
            attach(result, report, self._run, item.config)
            if self._run.settled:
                self._run.settled.take_note_of(result)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        outcome = getattr(report, "tqconf_result", {}).get("outcome", "")
        return {"error": ("error", "E", "ERROR"), "unsupported": ("unsupported", "u", "UNSUPPORTED")}.get(outcome)
