"""What a reader is told about a report: in the terminal, in Markdown and in HTML alike."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import geometric_mean

from tqconf.report.causes import Cause, broken_requirement, causes_of, counted, out_of_reach
from tqconf.report.deployment import comparison_of, facts_of, remedies_of
from tqconf.report.model import (
    NOT_JUDGED,
    SAVED_TRAFFIC,
    Change,
    Comparison,
    Report,
    Result,
    Scope,
    Verdict,
    is_under,
    layer_of,
)

_ANSWERS: dict[Verdict, str] = {"pass": "SAFE", "fail": "UNSAFE", "incomplete": "COULD NOT TELL"}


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
    if questions := report.open_questions:
        tally += f"; {counted(len(questions), 'open question')}"
    if report.deployment:
        return f"{_ANSWERS[report.verdict]}: {report.deployment.file} on {what_and_where(report)}: {tally}"
    return f"{report.verdict.upper()}: {what_and_where(report)}: {tally}"


def short(case: str) -> str:
    return case.partition("::")[2] or case


def rerun_command(result: Result, scope: Scope) -> str:
    if (saved := result.facts.get(SAVED_TRAFFIC)) and os.path.isfile(saved):
        return shlex.join(["tqconf", "repro", saved, "--", *scope.rerun_options])
    folder, slash, rest = result.id.partition("/")
    return shlex.join(["tqconf", "run", *scope.rerun_options, scope.own_folders.get(folder, folder) + slash + rest])


def _paragraph(title: str, fields: dict[str, str]) -> str:
    """Return a title, and beneath it each field that has a value."""
    lines = [f"{name + ':':<14}{value}" for name, value in fields.items() if value]
    return "\n  ".join([title, *(line.replace("\n", "\n" + " " * 16) for line in lines)])


def explain(cause: Cause, scope: Scope) -> str:
    """Tell a fault, and the one case that shows it best."""
    first = cause.cases[0]
    fields = {
        "users see": cause.users_see if cause.is_named else "",
        "reached with": cause.settings,
        "workaround": cause.workaround,
        "patch": cause.patch,
        "link": cause.link,
        "baseline": cause.changes.get(first.id, ""),
        "breaks": broken_requirement(first),
        "found": first.message,
        "rerun": rerun_command(first, scope),
    }
    return _paragraph(f"{cause.name}  ({', '.join([*cause.marks, cause.extent])})", fields)


def evidence(cause: Cause, result: Result) -> str:
    """Return what one case of a fault found, and how that is worse than in the baseline."""
    change = f" ({cause.changes[result.id]})" if result.id in cause.changes else ""
    return f"{result.requirement}{change}: {result.message}"


def _without_verdict(report: Report) -> list[str]:
    """Return a paragraph for each reason why cases ended with no verdict."""
    groups = defaultdict(list)
    for result in report.results:
        if result.outcome in ("error", "skipped"):
            groups[result.message].append(result)
    paragraphs = []
    for first, *others in groups.values():
        if first.symptom == NOT_JUDGED:
            title = f"NOT JUDGED  {first.requirement} ran, but can neither blame nor acquit the subject."
        else:
            title = "ERROR  No verdict, and no fault of the subject." if first.outcome == "error" else "NOT RUN"
        fields = {
            "reason": first.message,
            "rerun": rerun_command(first, report.scope),
            "also": "\n".join(_at_most(3, [short(result.id) for result in others])),
        }
        paragraphs.append(_paragraph(title, fields))
    return paragraphs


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


def open_questions(report: Report) -> list[str]:
    """Return a paragraph for each thing that rules out a pass, with the step that settles it."""
    return [
        _paragraph("OPEN QUESTION", {"found": question.found, "to settle it": question.to_settle})
        for question in (report.open_questions if report.verdict == "fail" else report.why_inconclusive())
    ]


def notices(report: Report) -> list[str]:
    """Return a paragraph for each thing that went wrong or changed, other than a fault."""
    parts = [*_not_applied(report), *_without_verdict(report)]
    if found := report.baseline:
        failed = {result.id for result in report.failures()}
        stale = f"entries of {found.name} that match nothing"
        parts += _listed("WORSE", (change for change in found.worse if change.id not in failed))
        refused = {result.id for result in report.results if result.outcome == "unsupported"}
        parts += _listed("FIXED", (change for change in found.fixed if change.id not in refused))
        parts += _listed("REFUSED, in place of", (change for change in found.fixed if change.id in refused))
        parts += _listed("STALE", (Change(case, stale) for case in found.unmatched))
    remedies = filter(None, [remedies_of(report), comparison_of(report)])
    return [*parts, *report.problems, *open_questions(report), *remedies]


def findings(report: Report) -> list[str]:
    """Return a paragraph for each fault, and then the notices. With a baseline, only for what changed."""
    scope = report.scope
    news = [cause for cause in causes_of(report) if cause.is_news]
    parts = [explain(cause, scope) for cause in news if cause.in_reach]
    if unreachable := [explain(cause, scope) for cause in news if not cause.in_reach]:
        reached = "the failures above, and none below" if parts else "none of these failures"
        parts += [f"--- The model and flags of {scope.recipe} can reach {reached}. ---", *unreachable]
    return [*parts, *notices(report)]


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
    lines = [f"{name}: {text}" for name, text in facts_of(report)]
    for result in report.results:
        facts = result.facts
        if "judged" in facts and (speed := result.speeds.get("tokens/s")):
            lines.append(f"speed: {speed:g} tokens/s, {facts['recipe']}, {facts['workload']}; {facts['judged']}")
        lines += [f"{name}: {fact}" for name, fact in facts.items() if name.startswith("quality")]
        if "fallback" in facts:
            lines.append(f"cost: {facts['recipe']}, {facts['workload']}: {facts['fallback']}")
        if result.outcome == "unsupported" and result.is_served:
            lines.append(f"unsupported: {short(result.id)}: {result.message[:200]}")
    if any(out_of_reach(result, scope) for result in report.results):
        lines.append(f"out of reach: what the model and flags of {scope.recipe} cannot meet; it still counts as failed")
    lines += [f"left out: {line}" for line in _left_out(scope)]
    if scope.untested:
        lines.append(f"untested on the canary: {', '.join(scope.untested)}")
    if scope.deselected:
        lines.append(f"not selected: {scope.deselected} cases" + (f", by {scope.selection}" if scope.selection else ""))
    if not is_under("suites", scope.paths):
        lines.append(f"not selected: all but {' '.join(scope.paths)}")
    if found := report.baseline:
        unselected = f"; {found.not_selected} of its cases were not selected" if found.not_selected else ""
        faster = f"; speed {change}" if (change := speed_change(found)) else ""
        lines.append(f"baseline: {found.name} excuses {counted(found.as_expected, 'failure')}{unselected}{faster}")
    return lines


def _which_build(subject: dict[str, str]) -> list[str]:
    """Return a line on the copy that was tested, since a fork has the version of its release."""
    if "path" not in subject:
        return []
    line, edited = f"tested: {subject['path']}", subject.get("edited files", "unknown")
    if edited == "none":
        line += ", as installed"
    elif edited != "unknown":
        line += f", with {counted(len(edited.split(',')), 'edited file')}"
    return [line]


def text(report: Report) -> str:
    """Return all that a reader is told, but the headline."""
    return "\n\n".join([*findings(report), "\n".join([*remarks(report), *_which_build(report.subject)])]).strip()
