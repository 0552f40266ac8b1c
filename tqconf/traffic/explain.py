"""Make a failure of traffic useful: shrink it, send it to the control, and save it."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.outcomes.measurements import note
from tqconf.report.causes import counted
from tqconf.report.model import SAVED_SUFFIX, SAVED_TRAFFIC
from tqconf.spec.catalog import known_fault
from tqconf.traffic.check import check
from tqconf.traffic.schedule import SavedFailure, Schedule
from tqconf.traffic.shrink import OutOfTime, shrink
from tqconf.traffic.trial import Failure, Trial

SHRINKING_SECONDS = 120  # for all the failures of one server
KNOWN_FAULT_SECONDS = 5  # a gate meets these in every run
CONTROL_REPLAYS = 2
REQUIREMENT = "E2E-25"  # by which a known fault of traffic is found


@dataclass
class Explainer:
    trial: Trial
    folder: Path
    say: Callable[[str], None]
    replayed: Path | None  # the file that the failure came from, which is not shrunk or saved again
    seconds_left: float = SHRINKING_SECONDS
    _done: dict[str, tuple[Violation, Path]] = field(default_factory=dict)  # by symptom

    def _fails(self, failure: Failure, served: ServerUnderTest, schedule: Schedule) -> bool:
        """Tell whether a replay goes wrong in the same way."""
        try:
            _, history = self.trial.send(schedule, served)
        except Violation:
            return failure.aspect is None
        return any(finding.aspect is failure.aspect for finding in check(history, self.trial.profile))

    def _shrunk(self, failure: Failure, seconds: float) -> Schedule:
        start = time.monotonic()

        def fails(smaller: Schedule) -> bool:
            with suppress(HarnessError):
                if time.monotonic() < start + seconds:
                    return self._fails(failure, self.trial.served, smaller)
            raise OutOfTime

        name, requests = self.trial.served.spec.name, counted(len(failure.schedule.requests), "request")
        if seconds > 0:
            self.say(f"{name} fails under traffic ({failure.violation.symptom}), and its {requests} are being shrunk")
        schedule = shrink(failure.schedule, failure.suspects, fails)
        self.seconds_left -= time.monotonic() - start
        return schedule

    def _explain(self, failure: Failure, case: str) -> tuple[Violation, Path]:
        served, violation, schedule = self.trial.served, failure.violation, failure.schedule
        control_passes = None
        if served.spec.explains_failures and violation.symptom != "hang":  # each replay would take minutes
            is_known = known_fault(REQUIREMENT, violation.symptom, violation.message, str(served.engine.owned_by))
            if not self.replayed:
                schedule = self._shrunk(failure, min(self.seconds_left, KNOWN_FAULT_SECONDS if is_known else math.inf))
            if not is_known:  # a known fault's entry tells whether it needs a quantized cache
                fails = partial(self._fails, failure, schedule=schedule)
                control_passes = served.ask_control(lambda control: not any(map(fails, [control] * CONTROL_REPLAYS)))
        message = f"{violation.message}. It was seen with {counted(len(schedule.requests), 'request')}"
        if control_passes is not None:
            message += ", and an unquantized cache " + ("serves them rightly" if control_passes else "fails too")
        name = re.sub(r"[^\w+]+", "-", f"{served.spec.name}-{failure.aspect or violation.symptom}")
        path = self.replayed or self.folder / f"{name}{SAVED_SUFFIX}"
        if not self.replayed:
            SavedFailure(case, violation.message, schedule).write(path)
        return replace(violation, message=message), path

    def explained(self, failure: Failure, case: str) -> Violation:
        """Return the failure's violation. Only its message has changed, so that a baseline holds it steadily."""
        symptom = failure.violation.symptom
        if symptom not in self._done:  # a crash fails many cases
            self._done[symptom] = self._explain(failure, case)
        violation, path = self._done[symptom]
        note(SAVED_TRAFFIC, path)
        return violation
