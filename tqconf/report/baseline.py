"""Find what got worse, and what got better. Baselines and `tqconf compare` share this one comparison."""

import math
import re
from dataclasses import dataclass, field, replace

from tqconf.report.identity import stored_identity
from tqconf.report.model import NOT_APPLICABLE, Change, Comparison, Report, Result, SpeedChange
from tqconf.spec.catalog import ANY_ENGINE, known_fault
from tqconf.spec.floors import SLOWER
from tqconf.spec.needs import SINCE_THE_FIRST_RELEASE

# A failure's distance from its limit is the same in each run on one device, and moves by 1e-3 between devices.
BY_MORE = 1.25


@dataclass(frozen=True)
class ExpectedFailure:
    way: str
    measured: float | None = None

    @classmethod
    def of(cls, result: Result) -> "ExpectedFailure":
        """Say how a result fails. A crash has no measurement, so the start of its message tells it from another."""
        way = result.fault or result.symptom or "failed"
        if result.limit is not None:
            return cls(way, math.inf if result.measured is None else float(f"{result.measured:.4g}"))
        gist = re.sub(r"\d+(\.\d+)?", "N", re.split(r" \((?:at|log:) |['\"]", result.message)[0])[:60].strip()
        return cls(way if result.fault else f"{way}: {gist}")


@dataclass
class Baseline:
    """What an earlier run found. A case that it does not list is expected to pass."""

    name: str
    seed: int = 0
    gpu: str = ""
    failed: dict[str, ExpectedFailure] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)
    speeds: dict[str, dict[str, float]] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)  # the reasons for which cases did not run
    passed: set[str] | None = None  # only a report lists these
    made_for: dict[str, str] = field(default_factory=dict)

    @property
    def of_first_release(self) -> bool:
        """Whether it is from when a case passed on a subject that lacked what the case is about."""
        return "recipe" not in self.made_for

    @classmethod
    def of(cls, report: Report, name: str) -> "Baseline":
        return cls(
            name,
            seed=report.scope.seed,
            gpu=report.environment.get("gpu", ""),
            failed={result.id: ExpectedFailure.of(result) for result in report.failures()},
            refused={result.id for result in report.results if result.outcome == "unsupported"},
            speeds={result.id: result.speeds for result in report.results if result.speeds},
            left_out=set(report.scope.left_out.values()),
            passed={result.id for result in report.results if result.outcome == "passed"},
            made_for=stored_identity(report),
        )

    def _expects_pass(self, case: str) -> bool:
        return case not in self.failed and case not in self.refused and (self.passed is None or case in self.passed)

    def speed_changes(self, result: Result) -> list[SpeedChange]:
        old = self.speeds.get(result.id, {})
        return [SpeedChange(result.id, name, old[name], new) for name, new in result.speeds.items() if old.get(name)]

    def how_worse(self, result: Result, seed: int, gpu: str) -> str | None:
        """Say how a result is worse, if it is. Errors compare only under one seed, and speeds only on one GPU."""
        if result.outcome == "failed":
            old, new = self.failed.get(result.id), ExpectedFailure.of(result)
            if old is None:
                return "new failure"
            # The first release gave any engine's failure the name of vLLM's fault with the same symptom.
            misnamed = known_fault(str(result.requirement), str(result.symptom), result.message, ANY_ENGINE)
            unnamed = ExpectedFailure.of(replace(result, fault=None))  # as stored before the fault got its name
            if old.way.lower() not in (new.way.lower(), misnamed, unnamed.way.lower()):
                return f"fails differently: it was {old.way}"
            if seed == self.seed and result.limit is not None and None not in (old.measured, new.measured):
                before, now = (abs((failure.measured or 0) - result.limit) for failure in (old, new))
                if now > BY_MORE * before and not result.speeds:
                    return f"fails by more: it was {old.measured:.4g}"
        passed_vacuously = result.symptom == NOT_APPLICABLE and self.of_first_release
        if result.outcome == "unsupported" and self._expects_pass(result.id) and not passed_vacuously:
            return "passed, and is now refused"
        slower = [c for c in self.speed_changes(result) if c.new < SLOWER * c.old and gpu.lower() == self.gpu.lower()]
        return f"slower: {slower[0].new:g} {slower[0].name}, from {slower[0].old:g}" if slower else None

    def matches_nothing(self, report: Report) -> bool:
        """Tell whether the baseline has entries, and all are for cases that this subject does not have."""
        entries = {*self.failed, *self.refused, *self.speeds, *(self.passed or ())}
        ran = {result.id for result in report.results}
        return bool(entries) and all(report.scope.selects(case) for case in entries - ran) and not entries & ran

    def compare(self, report: Report) -> Comparison:
        found = Comparison(self.name)
        scope = report.scope
        for result in report.results:
            found.speeds += self.speed_changes(result)
            if how := self.how_worse(result, scope.seed, report.environment.get("gpu", "")):
                found.worse.append(Change(result.id, how))
            elif result.outcome == "failed":
                found.as_expected += 1
            elif result.id in self.failed and result.outcome in ("passed", "unsupported"):
                found.fixed.append(Change(result.id, self.failed[result.id].way))
            elif result.id in self.refused and result.outcome == "passed":
                found.fixed.append(Change(result.id, "refused"))
        if report.problems:  # the run did not get as far as knowing its cases
            return found

        ran = {result.id for result in report.results}
        excused = self.left_out | {need.reason for need in SINCE_THE_FIRST_RELEASE if self.of_first_release}
        newly_left_out = {case for case, why in scope.left_out.items() if why not in excused}
        expected = (newly_left_out if self.passed is None else self.passed) | self.failed.keys() | self.refused
        for case in sorted(expected - ran):
            if not scope.selects(case):
                found.not_selected += 1
            elif self._expects_pass(case):
                found.worse.append(Change(case, f"missing: {scope.left_out.get(case, 'the run has no such case')}"))
            else:
                found.unmatched.append(case)
        return found
