"""What a reader is told about a report: in the terminal, in Markdown and in HTML alike."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import geometric_mean

from tqconf.report.model import NOT_JUDGED, Change, Comparison, Report, Result, Scope, layer_of
from tqconf.spec.catalog import faults, requirements


def what_and_where(report: Report) -> str:
    subject = " ".join(filter(None, [report.subject["name"], report.subject.get("version")]))
    if not report.scope.target:
        return subject
    if report.scope.emulated:
        return f"{subject} for {report.scope.target}, emulated on the CPU"
    gpu = report.environment.get("gpu")
    return f"{subject} for {report.scope.target}" + (f", on {gpu}" if gpu else "")


def headline(report: Report) -> str:
    tally = ", ".join(f"{count} {outcome}" for outcome, count in report.counts().most_common()) or "nothing ran"
    if found := report.baseline:
        tally += f"; against {found.name}, {len(found.worse)} worse and {len(found.fixed)} fixed"
    scope = report.scope
    if scope.narrowed_by and scope.deselected:
        tally += f"; {scope.deselected} more were dropped by {' and '.join(scope.narrowed_by)}"
    if scope.quantization == "assumed":
        tally += "; a quantized cache is only assumed (--tq-assume-quantized)"
    elif scope.quantization == "not selected" and report.verdict == "pass":
        tally += "; whether the cache is quantized was not checked"
    return f"{report.verdict.upper()}: {what_and_where(report)}: {tally}"


def short(case: str) -> str:
    return case.partition("::")[2] or case


def out_of_reach(result: Result, scope: Scope) -> bool:
    """Tell whether the run's recipe cannot meet this failure. What its own server got wrong is within reach."""
    if result.outcome != "failed" or result.is_served:
        return False
    entry = faults().get(result.fault or "") or requirements().get(result.requirement or "")
    return entry is not None and any(condition in scope.ruled_out for condition in entry.only_with)


def _rank(result: Result) -> int:
    """Rank a result by how well it tells its fault: the fault's own smallest case is best."""
    if (fault := faults().get(result.fault or "")) and result.id == f"suites/{fault.case}":
        return 0
    requirement = requirements().get(result.requirement or "")
    return 1 if requirement and requirement.leads else 2


def groups(results: list[Result]) -> list[list[Result]]:
    """Group the results that tell the same story: known faults first, then other failures, then what has no verdict."""
    grouped = defaultdict(list)
    for result in sorted(results, key=lambda result: (result.outcome != "failed", not result.fault)):
        if result.outcome in ("failed", "error", "skipped"):
            grouped[result.cause if result.outcome == "failed" else result.message].append(result)
    return [sorted(group, key=_rank) for group in grouped.values()]


def rerun_command(case: str, scope: Scope) -> str:
    return shlex.join(["tqconf", "run", *scope.rerun_options, case])


def explain(group: list[Result], scope: Scope, change: str | None = None) -> str:
    """Tell a group's first result in full, and name the others."""
    first = group[0]
    if first.outcome == "failed":
        requirement = requirements().get(first.requirement or "")
        lines = [f"{first.requirement}  {requirement.must if requirement else ''}", first.message]
    elif first.symptom == NOT_JUDGED:
        lines = [f"NOT JUDGED  {first.requirement} ran, but can neither blame nor acquit the subject.", first.message]
    else:
        title = "ERROR  No verdict, and no fault of the subject." if first.outcome == "error" else "NOT RUN"
        lines = [title, first.message]
    if change:
        lines.append(f"baseline:    {change}")
    if fault := faults().get(first.fault or ""):
        lines += [f"known fault: {fault.slug}  {fault.link}", f"workaround:  {fault.workaround}"]
    lines.append(f"rerun:       {rerun_command(first.id, scope)}")
    lines += [f"also:        {name}" for name in _at_most(3, [short(result.id) for result in group[1:]])]
    return "\n  ".join(lines)


def _at_most(count: int, names: list[str]) -> list[str]:
    return [*names[:count], f"and {len(names) - count} more"] if len(names) > count else names


def _listed(title: str, changes: Iterable[Change]) -> list[str]:
    cases = defaultdict(list)
    for change in changes:
        cases[change.how].append(short(change.id))
    return ["\n  ".join([f"{title}  {how}", *_at_most(8, names)]) for how, names in cases.items()]


def speed_change(found: Comparison) -> str | None:
    """Return the change in speed, as the geometric mean over all speeds that both runs have."""
    ratios = [change.new / change.old for change in found.speeds if min(change.new, change.old) > 0]
    return f"{geometric_mean(ratios) - 1:+.1%}" if ratios else None


def findings(report: Report) -> list[str]:
    """Return a paragraph for each thing that went wrong, the most relevant first. With a baseline, only changes."""
    scope = report.scope
    found = report.baseline
    changes = {change.id: change.how for change in found.worse} if found else {}
    shown = [r for r in report.results if not found or r.outcome != "failed" or r.id in changes]

    def explained(results: list[Result]) -> list[str]:
        return [explain(group, scope, changes.get(group[0].id)) for group in groups(results)]

    parts = explained([result for result in shown if not out_of_reach(result, scope)])
    if unreachable := explained([result for result in shown if out_of_reach(result, scope)]):
        reached = "the failures above, and none below" if parts else "none of these failures"
        parts += [f"--- The model and flags of {scope.recipe} can reach {reached}. ---", *unreachable]
    if found:
        failed = {result.id for result in report.failures()}
        stale = f"entries of {found.name} that match nothing"
        parts += _listed("WORSE", (change for change in found.worse if change.id not in failed))
        parts += _listed("FIXED", found.fixed)
        parts += _listed("STALE", (Change(case, stale) for case in found.unmatched))
    doubts = report.doubts() if report.verdict == "incomplete" else []
    return [*_not_applied(report), *parts, *report.problems, *doubts]


def _not_applied(report: Report) -> list[str]:
    """Return a paragraph for each kind of plugin or patch that did not take effect in the build."""
    paragraphs = []
    for kind in ("failed plugins", "failed patches", "skipped patches"):
        if kind in report.subject:
            names = defaultdict(list)
            for name, _, reason in (entry.partition(": ") for entry in report.subject[kind].split("; ")):
                names[reason].append(name)
            lines = [f"{', '.join(group)}: {reason}" for reason, group in names.items()]
            paragraphs.append("\n  ".join([kind.upper(), *lines]))
    return paragraphs


def _left_out(scope: Scope) -> list[str]:
    """Return one line for each reason why cases were left out."""
    layers: dict[str, Counter[str]] = defaultdict(Counter)
    for case, reason in scope.left_out.items():
        layers[reason][layer_of(case)] += 1
    return [f"{counts.total()} in {', '.join(sorted(counts))}: {reason}" for reason, counts in layers.items()]


def remarks(report: Report) -> list[str]:
    """Return a line for each thing that the verdict does not cover."""
    scope = report.scope
    lines = []
    for result in report.results:
        facts = result.facts
        if "judged" in facts and (speed := result.speeds.get("tokens/s")):
            lines.append(f"speed: {speed:g} tokens/s, {facts['recipe']}, {facts['workload']}; {facts['judged']}")
        if result.outcome == "unsupported" and result.is_served:
            lines.append(f"unsupported: {short(result.id)}: {result.message[:200]}")
    lines += [f"left out: {line}" for line in _left_out(scope)]
    if scope.untested:
        lines.append(f"untested on the canary: {', '.join(scope.untested)}")
    if scope.deselected:
        lines.append(f"not selected: {scope.deselected} cases" + (f", by {scope.selection}" if scope.selection else ""))
    if scope.paths:
        lines.append(f"not selected: all but {' '.join(scope.paths)}")
    if found := report.baseline:
        unselected = f"; {found.not_selected} of its cases were not selected" if found.not_selected else ""
        faster = f"; speed {change}" if (change := speed_change(found)) else ""
        lines.append(f"baseline: {found.as_expected} failures are as {found.name} expects{unselected}{faster}")
    return lines


def text(report: Report) -> str:
    """Return all that a reader is told, but the headline."""
    return "\n\n".join([*findings(report), "\n".join(remarks(report))]).strip()
