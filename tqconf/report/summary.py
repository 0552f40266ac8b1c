"""What a reader is told about a report, in the terminal and in Markdown alike."""

import shlex
from collections import defaultdict
from collections.abc import Iterable

from tqconf.catalog import faults, requirements
from tqconf.report.model import Report, Result, Scope


def headline(report: Report) -> str:
    scope, counts = report.scope, report.counts()
    subject = " ".join(filter(None, [report.subject["name"], report.subject.get("version")]))
    where = "emulated on the CPU" if scope.emulated else f"on {report.environment.get('gpu', 'no GPU')}"
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "nothing ran"
    return f"{report.verdict.upper()}: {subject}{f' for {scope.target}, {where}' if scope.target else ''}: {tally}"


def groups(results: Iterable[Result]) -> list[list[Result]]:
    """Results that tell the same story, together: known faults first, then other failures, then the rest."""
    grouped = defaultdict(list)
    for result in results:
        if result.outcome == "failed":
            grouped[0 if result.fault else 1, result.fault or f"{result.requirement} {result.symptom}"].append(result)
        elif result.outcome in ("error", "skipped"):
            grouped[2, result.message].append(result)
    return [group for _, group in sorted(grouped.items(), key=lambda item: item[0][0])]


def explain(group: list[Result], scope: Scope) -> str:
    """The first result in full, and the others by name."""
    first = group[0]
    if first.outcome == "failed" and first.requirement:
        lines = [f"{first.requirement}  {requirements()[first.requirement].must}", first.message]
    else:
        lines = [
            "ERROR  No verdict, and no fault of the subject." if first.outcome == "error" else "NOT RUN",
            first.message,
        ]
    if first.fault:
        fault = faults()[first.fault]
        lines += [f"known fault: {fault.slug}  {fault.link}", f"workaround:  {fault.workaround}"]
    lines.append(f"rerun:       {shlex.join(['tqconf', 'run', *scope.rerun_options, first.id])}")
    others = [result.id.partition("::")[2] for result in group[1:]]
    lines += [f"also:        {name}" for name in others[:3]]
    if others[3:]:
        lines.append(f"             and {len(others[3:])} more")
    return "\n  ".join(lines)


def left_out(scope: Scope) -> list[str]:
    """One line for each reason."""
    files: dict[str, list[str]] = defaultdict(list)
    for case, reason in scope.left_out.items():
        files[reason].append(case.partition("::")[0].removeprefix("suites/"))
    return [f"{len(names)} in {', '.join(sorted(set(names)))}: {reason}" for reason, names in files.items()]


def text(report: Report) -> str:
    """Everything but the headline."""
    parts = [explain(group, report.scope) for group in groups(report.results)] + report.problems
    remarks = [f"left out: {line}" for line in left_out(report.scope)]
    if report.scope.deselected:
        remarks.append(f"not selected: {report.scope.deselected} cases")
    return "\n\n".join([*parts, "\n".join(remarks)]).strip()
