"""The faults of a report: its failures, grouped by their cause. Every format opens with this one view."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from tqconf.report.model import Report, Result, Scope
from tqconf.spec.catalog import Fault, faults, load_fixture, requirements

Standing = Literal["new", "worse", "as before"]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@dataclass(frozen=True)
class Cause:
    """A known fault, or the failures of one requirement that have one symptom and no name."""

    name: str
    cases: list[Result]  # the one that tells it best comes first
    users_see: str
    settings: str  # that reach it
    workaround: str
    patch: str  # the command that prints one, if there is one
    link: str
    standing: Standing | None  # None without a baseline
    changes: dict[str, str]  # case id: how it is worse than in the baseline
    in_reach: bool  # of the run's recipe, if it has one

    @property
    def is_named(self) -> bool:
        return bool(self.cases[0].fault)

    @property
    def is_news(self) -> bool:
        """Whether it counts against the verdict."""
        return self.standing != "as before"

    @property
    def marks(self) -> list[str]:
        """What stands beside the name, such as `new` and `no name`."""
        marks: list[str] = [self.standing] if self.standing else []
        if not self.is_named:
            marks.append("no name")
        if not self.in_reach:
            marks.append("out of reach")
        return marks

    @property
    def extent(self) -> str:
        return counted(len(self.cases), "case")


def out_of_reach(result: Result, scope: Scope) -> bool:
    """Tell whether the run's recipe cannot meet this failure. What its own server got wrong is within reach."""
    if result.outcome != "failed" or result.is_served:
        return False
    entry = faults().get(result.fault or "") or requirements().get(result.requirement or "")
    return entry is not None and any(condition in scope.ruled_out for condition in entry.only_with)


def broken_requirement(result: Result) -> str:
    """Return the id and the text of a result's requirement."""
    requirement = requirements().get(result.requirement or "")
    return f"{requirement.id}: {requirement.must}" if requirement else str(result.requirement)


def _rank(result: Result) -> int:
    """Rank a result by how well it tells its fault: the fault's own smallest case is best."""
    if (fault := faults().get(result.fault or "")) and result.id == f"suites/{fault.case}":
        return 0
    requirement = requirements().get(result.requirement or "")
    return 1 if requirement and requirement.leads else 2


def _in_words(conditions: tuple[str, ...]) -> list[str]:
    return [load_fixture("conditions").get(condition, condition) for condition in conditions]


def _known_settings(fault: Fault) -> str:
    gpu = [f"a GPU such as {fault.target}"] if fault.target else []
    return " and ".join([*_in_words(fault.only_with), *gpu]) or "no special setting"


def _parameters(case: str) -> list[str]:
    """Return the parameters in a case's id, such as `preset=k8v4`."""
    inside = case.partition("[")[2].removesuffix("]")
    return [part for part in re.split(r"-(?=\w+=)", inside) if "=" in part]


def _observed_settings(cases: list[Result]) -> str:
    """Say what the failures with no name have in common. That they need it is not known."""
    first, *others = (_parameters(result.id) for result in cases)
    shared = [parameter for parameter in first if all(parameter in other for other in others)]
    return f"not known; seen with {', '.join(shared)}" if shared else "not known"


def _standing(cases: list[Result], changes: dict[str, str]) -> Standing:
    if not changes:
        return "as before"
    return "new" if all(changes.get(result.id) == "new failure" for result in cases) else "worse"


def _cause(name: str, failures: list[Result], report: Report, worse: dict[str, str]) -> Cause:
    changes = {result.id: worse[result.id] for result in failures if result.id in worse}
    cases = sorted(failures, key=lambda result: (result.id not in changes, _rank(result)))
    fault = faults().get(name)
    return Cause(
        name,
        cases,
        users_see=(fault.users_see or fault.summary) if fault else f"It breaks {broken_requirement(cases[0])}",
        settings=_known_settings(fault) if fault else _observed_settings(cases),
        workaround=fault.workaround if fault else "none is known",
        patch=f"tqconf patch {name}" if fault and fault.patch else "",
        link=fault.link if fault else "",
        standing=_standing(cases, changes) if report.baseline else None,
        changes=changes,
        in_reach=not all(out_of_reach(result, report.scope) for result in cases),
    )


def causes_of(report: Report) -> list[Cause]:
    """Return a report's faults, the news first.

    What is worse than the baseline comes before what it expects, and what the recipe can reach before what it cannot.
    Within each, failures with no name come first, and then the known faults in the order of `fixtures/`.
    """
    worse = {change.id: change.how for change in report.baseline.worse} if report.baseline else {}
    failures = defaultdict(list)
    crashes: dict[str, str] = {}  # a server that died fails all of its cases with one message, which is one fault
    for result in report.failures():
        is_crash = result.is_served and result.symptom == "crash" and not result.fault
        failures[crashes.setdefault(result.message, result.cause) if is_crash else result.cause].append(result)
    place = {slug: index for index, slug in enumerate(faults())}
    causes = [_cause(name, results, report, worse) for name, results in failures.items()]
    return sorted(causes, key=lambda c: (not c.is_news, not c.in_reach, c.is_named, place.get(c.name, -1)))


def tally(causes: list[Cause]) -> str:
    """Return the title of a list of faults, such as `9 faults in 99 cases, 1 with no name`."""
    parts = [f"{counted(len(causes), 'fault')} in {counted(sum(len(cause.cases) for cause in causes), 'case')}"]
    if unnamed := sum(not cause.is_named for cause in causes):
        parts.append(f"{unnamed} with no name")
    if any(cause.standing for cause in causes):
        parts.append(f"{sum(cause.is_news for cause in causes) or 'none'} new or worse")
    return ", ".join(parts)
