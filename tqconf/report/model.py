"""What `report.json` holds. docs/interface.md describes the format."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tqconf.catalog import faults

SCHEMA = 1
Outcome = Literal["passed", "failed", "error", "unsupported", "skipped"]
Verdict = Literal["pass", "fail", "incomplete"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "incomplete": 3}
BAD_USAGE = 2


@dataclass(frozen=True)
class Result:
    id: str
    requirement: str | None
    outcome: Outcome
    fault: str | None = None
    symptom: str | None = None
    message: str = ""
    measured: float | None = None
    limit: float | None = None
    facts: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass
class Scope:
    target: str | None  # such as "sm120"; None if the run stopped before it had one
    emulated: bool
    selection: str
    seed: int
    rerun_options: list[str]  # what `tqconf run` needs to run a case of this report in the same way
    deselected: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # case id: why this subject and device cannot run it


@dataclass
class Report:
    subject: dict[str, str]
    scope: Scope
    environment: dict[str, str]
    results: list[Result] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # what went wrong outside any case

    def counts(self) -> Counter[Outcome]:
        return Counter(result.outcome for result in self.results)

    @property
    def verdict(self) -> Verdict:
        counts = self.counts()
        if counts["failed"]:
            return "fail"
        if self.problems or counts["error"] or counts["skipped"] or not counts["passed"]:
            return "incomplete"
        return "pass"

    def to_dict(self) -> dict[str, Any]:
        seen = [faults()[slug] for slug in sorted({result.fault for result in self.results if result.fault})]
        known = {f.slug: {"summary": f.summary, "link": f.link, "workaround": f.workaround} for f in seen}
        return {"schema": SCHEMA, "verdict": self.verdict, **asdict(self), "faults": known}
