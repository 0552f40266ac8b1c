"""Find what got worse, and what got better. Baselines and `tqconf compare` share this one comparison."""

import math
from dataclasses import dataclass, field

from tqconf.report.model import Change, Comparison, Report, Result, SpeedChange
from tqconf.report.signatures import signatures_match
from tqconf.spec.catalog import faults
from tqconf.spec.floors import SLOWER

# A failure is worse once it is this many times as far from its limit. That distance is the same in each run on one
# device, and moves by 1e-3 between devices.
ALLOWED_GROWTH = 1.25


@dataclass(frozen=True)
class ExpectedFailure:
    name: str  # of a known fault, or else of a symptom
    signature: str = ""  # tells one crash from another; a known fault and a measured error need none
    measured: float | None = None

    @classmethod
    def of(cls, result: Result) -> "ExpectedFailure":
        name = result.fault or result.symptom or "failed"
        if result.limit is not None:
            return cls(name, measured=math.inf if result.measured is None else float(f"{result.measured:.4g}"))
        return cls(name, "" if result.fault else result.signature)

    def describes(self, result: Result) -> bool:
        """Tell whether a result fails in this way. Its fault may have been given a name since, or another one."""
        name, symptom = self.name.lower(), result.symptom or "failed"
        if name == result.fault:
            return True
        if name == symptom.lower() and (result.limit is not None or self.measured is None):
            return signatures_match(self.signature, result.signature if result.limit is None else "")
        patterns = faults()[name].seen_as if name in faults() else ()
        return any(pattern.matches(str(result.requirement), symptom, result.message) for pattern in patterns)

    def __str__(self) -> str:
        return f"{self.name}: {self.signature}" if self.signature else self.name


@dataclass
class Baseline:
    """What an earlier run found. A case that it does not list is expected to pass."""

    name: str
    seed: int = 0
    gpu: str = ""
    failed: dict[str, ExpectedFailure] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)
    speeds: dict[str, dict[str, float]] = field(default_factory=dict)
    # Why a case may have no verdict: the names of unmet needs, and symptoms of the outcome `unsupported`.
    left_out: set[str] = field(default_factory=set)
    passed: set[str] | None = None  # only a report lists these
    made_for: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, report: Report, name: str) -> "Baseline":
        return cls(
            name,
            seed=report.scope.seed,
            gpu=report.environment.get("gpu", ""),
            failed={result.id: ExpectedFailure.of(result) for result in report.failures()},
            refused={result.id for result in report.results if result.outcome == "unsupported"},
            speeds={result.id: result.speeds for result in report.results if result.speeds},
            left_out=set(report.scope.also_excused).union(*report.scope.unmet_needs.values()),
            passed={result.id for result in report.results if result.outcome == "passed"},
            made_for=report.scope.made_for,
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
            if not old.describes(result):
                return f"fails differently: it was {old}"
            if seed == self.seed and result.limit is not None and None not in (old.measured, new.measured):
                before, now = (abs((failure.measured or 0) - result.limit) for failure in (old, new))
                if now > ALLOWED_GROWTH * before and not result.speeds:
                    return f"fails by more: it was {old.measured:.4g}"
        if result.outcome == "unsupported" and self._expects_pass(result.id) and result.symptom not in self.left_out:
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
                found.fixed.append(Change(result.id, str(self.failed[result.id])))
            elif result.id in self.refused and result.outcome == "passed":
                found.fixed.append(Change(result.id, "it was refused"))
        if report.problems:  # the run did not get as far as knowing its cases
            return found

        ran = {result.id for result in report.results}
        newly_left_out = {case for case in scope.left_out if self.left_out.isdisjoint(scope.unmet_needs.get(case, ()))}
        expected = (newly_left_out if self.passed is None else self.passed) | self.failed.keys() | self.refused
        for case in sorted(expected - ran):
            if not scope.selects(case):
                found.not_selected += 1
            elif self._expects_pass(case):
                found.worse.append(Change(case, f"missing: {scope.left_out.get(case, 'the run has no such case')}"))
            else:
                found.unmatched.append(case)
        return found
