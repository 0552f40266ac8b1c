"""What a reader is told about a report: in the terminal, in Markdown and in HTML alike."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import geometric_mean

from tqconf.catalog import faults, requirements
from tqconf.report.model import Change, Comparison, Report, Result, Scope


def headline(report: Report) -> str:
    scope, counts = report.scope, report.counts()
    subject = " ".join(filter(None, [report.subject["name"], report.subject.get("version")]))
    card = report.environment.get("gpu")
    where = "emulated on the CPU" if scope.emulated else f"on {card}" if card else ""
    place = ", ".join(filter(None, [f" for {scope.target}", where])) if scope.target else ""
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "nothing ran"
    if found := report.baseline:
        tally += f"; against {found.name}, {len(found.worse)} worse and {len(found.fixed)} fixed"
    return f"{report.verdict.upper()}: {subject}{place}: {tally}"


def short(case: str) -> str:
    return case.partition("::")[2] or case


def out_of_reach(result: Result, scope: Scope) -> bool:
    """Whether the run's recipe cannot meet this failure. What its own server got wrong is within reach."""
    if result.outcome != "failed" or result.id.startswith("suites/e2e/"):
        return False
    entry = faults().get(result.fault or "") or requirements().get(result.requirement or "")
    return entry is not None and any(condition in scope.ruled_out for condition in entry.only_with)


def _lead(result: Result) -> int:
    """A fault is best told by its own smallest case, or else by a plain copy."""
    fault = faults().get(result.fault or "")
    return 0 if fault and result.id == f"suites/{fault.case}" else 1 if result.requirement == "E2E-2" else 2


def groups(results: Iterable[Result]) -> list[list[Result]]:
    """Results that tell the same story, together: known faults first, then other failures, then the rest."""
    grouped = defaultdict(list)
    for result in results:
        if result.outcome == "failed":
            grouped[0 if result.fault else 1, result.fault or f"{result.requirement} {result.symptom}"].append(result)
        elif result.outcome in ("error", "skipped"):
            grouped[2, result.message].append(result)
    return [sorted(group, key=_lead) for _, group in sorted(grouped.items(), key=lambda item: item[0][0])]


def rerun_command(case: str, scope: Scope) -> str:
    return shlex.join(["tqconf", "run", *scope.rerun_options, case])


def explain(group: list[Result], scope: Scope, change: str | None = None) -> str:
    """The first result in full, and the others by name."""
    first = group[0]
    if first.outcome == "failed":
        requirement = requirements().get(first.requirement or "")
        lines = [f"{first.requirement}  {requirement.must if requirement else ''}", first.message]
    else:
        title = "ERROR  No verdict, and no fault of the subject." if first.outcome == "error" else "NOT RUN"
        lines = [title, first.message]
    if change:
        lines.append(f"baseline:    {change}")
    if fault := faults().get(first.fault or ""):
        lines += [f"known fault: {fault.slug}  {fault.link}", f"workaround:  {fault.workaround}"]
    lines.append(f"rerun:       {rerun_command(first.id, scope)}")
    others = [short(result.id) for result in group[1:]]
    lines += [f"also:        {name}" for name in others[:3]]
    if others[3:]:
        lines.append(f"             and {len(others[3:])} more")
    return "\n  ".join(lines)


def _listed(title: str, changes: Iterable[Change]) -> list[str]:
    cases = defaultdict(list)
    for change in changes:
        cases[change.how].append(short(change.id))
    return [
        "\n  ".join([f"{title}  {how}", *names[:8], *([f"and {len(names[8:])} more"] if names[8:] else [])])
        for how, names in cases.items()
    ]


def speed_change(found: Comparison) -> str | None:
    """The geometric mean over all speeds that both runs have."""
    ratios = [change.new / change.old for change in found.speeds if min(change.new, change.old) > 0]
    return f"{geometric_mean(ratios) - 1:+.1%}" if ratios else None


def findings(report: Report) -> list[str]:
    """What went wrong, the most relevant first. With a baseline, only what changed."""
    scope, found = report.scope, report.baseline
    changes = {change.id: change.how for change in found.worse} if found else {}
    shown = [r for r in report.results if not found or r.outcome != "failed" or r.id in changes]
    near, far = (
        [explain(g, scope, changes.get(g[0].id)) for g in groups(r for r in shown if out_of_reach(r, scope) == out)]
        for out in (False, True)
    )
    if far:
        verdict = "the failures above, and none below" if near else "none of these failures"
        near.append(f"--- The model and flags of {scope.recipe} can reach {verdict}. ---")
    parts = near + far
    if found:
        failed = {result.id for result in report.results if result.outcome == "failed"}
        parts += _listed("WORSE", (change for change in found.worse if change.id not in failed))
        parts += _listed("FIXED", found.fixed)
        parts += _listed(
            "STALE", (Change(case, f"entries of {found.name} that match nothing") for case in found.unmatched)
        )
    return parts + report.problems


def _left_out(scope: Scope) -> list[str]:
    """One line for each reason."""
    layers: dict[str, Counter[str]] = defaultdict(Counter)
    for case, reason in scope.left_out.items():
        layers[reason][case.removeprefix("suites/").partition("/")[0]] += 1
    return [f"{counts.total()} in {', '.join(sorted(counts))}: {reason}" for reason, counts in layers.items()]


def remarks(report: Report) -> list[str]:
    """What the verdict does not cover."""
    scope, found = report.scope, report.baseline
    lines = [
        f"speed: {r.speeds['tokens/s']:g} tokens/s, {r.facts.get('recipe')}, {r.facts.get('workload')}; "
        + r.facts["judged"]
        for r in report.results
        if "judged" in r.facts and "tokens/s" in r.speeds
    ]
    lines += [
        f"unsupported: {short(r.id)}: {r.message[:200]}"
        for r in report.results
        if r.outcome == "unsupported" and r.id.startswith("suites/e2e/")
    ]
    lines += [f"left out: {line}" for line in _left_out(scope)]
    if scope.untested:
        lines.append(f"untested on the canary: {', '.join(scope.untested)}")
    if scope.deselected:
        lines.append(f"not selected: {scope.deselected} cases")
    if found:
        unselected = f"; {found.not_selected} of its cases were not selected" if found.not_selected else ""
        speed = f"; speed {change}" if (change := speed_change(found)) else ""
        lines.append(f"baseline: {found.as_expected} failures are as {found.name} expects{unselected}{speed}")
    return lines


def text(report: Report) -> str:
    """Everything but the headline."""
    return "\n\n".join([*findings(report), "\n".join(remarks(report))]).strip()
