"""What `tqconf check` prints. All of it comes from the report."""

import textwrap

from tqconf.report import deployment, summary
from tqconf.report.causes import Cause, causes_of
from tqconf.report.model import DOES_NOT_START, Report

WIDTH = 120
MOST_REASONS = 3


def _field(name: str, text: str) -> str:
    indent = {"initial_indent": f"{name + ':':<13} ", "subsequent_indent": " " * 14}
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False, **indent)  # type: ignore[arg-type]


def _fault(cause: Cause, report: Report) -> list[str]:
    first = cause.cases[0]
    lines = [f"{cause.name}  {cause.link}".strip(), textwrap.indent(textwrap.fill(cause.users_see, WIDTH), "  ")]
    if not cause.is_named or first.symptom == "unplanned-memory":  # whose message has the sizes that would do
        lines.append(f"  found: {first.message}")
    if cause.patch:
        lines.append(f"  patch: {cause.patch}")
    if not cause.is_named:
        lines.append(f"  rerun: {summary.rerun_command(first, report.scope)}")
    return ["", *lines]


def verdict(report: Report) -> str:
    lines = ["", summary.headline(report)]
    causes = causes_of(report)
    if causes and report.tested_another_subject:
        lines += ["", "With these settings, the build that was run has these faults. The file's own build may not."]
    lines += [line for cause in causes for line in _fault(cause, report)]
    if patched := [cause.name for cause in causes if cause.patch]:
        lines += ["", f"For a bug report, run this before you patch: tqconf repro {patched[0]} --launch-file FILE"]
    lines += [line for paragraph in summary.open_questions(report) for line in ("", paragraph)]
    refuses_to_start = any(result.symptom == DOES_NOT_START for result in report.results)
    shown = ("error",) if refuses_to_start else ("error", "skipped")
    unjudged = [one.message for one in report.results if one.outcome in shown]
    reasons = list(dict.fromkeys([*report.problems, *unjudged]))[:MOST_REASONS]
    lines += ["", *(_field("not judged", reason) for reason in reasons)]
    return "\n".join([*lines, *(_field(name, text) for name, text in deployment.facts_of(report))])


def remedies(report: Report) -> str:
    return f"\n{deployment.remedies_of(report)}"


def comparison(report: Report) -> str:
    lines = str(deployment.comparison_of(report)).splitlines()
    return "\n".join(["", *(textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in lines)])
