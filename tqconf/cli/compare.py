"""`tqconf compare OLD NEW`"""

from argparse import Namespace
from dataclasses import replace

from tqconf.report import summary, tables
from tqconf.report.baseline import Baseline
from tqconf.report.causes import causes_of, counted, out_of_reach
from tqconf.report.files import read_report
from tqconf.report.model import EXIT_CODES, Comparison, Report
from tqconf.text.bad_input import BadInput


def _answer(new: Report, found: Comparison, same_gpu: bool) -> str:
    word = {"fail": "WORSE", "incomplete": "INCOMPLETE"}.get(new.verdict, "BETTER" if found.fixed else "THE SAME")
    change = summary.speed_change(found)
    speed = f"speed {change}{'' if same_gpu else ', on another GPU'}" if change else "no speeds to compare"
    return f"{word}: {len(found.worse)} worse, {len(found.fixed)} fixed, {found.as_expected} failing as before; {speed}"


def _differences(old: Report, new: Report) -> list[str]:
    before, after = (tables.about(report) | {"emulated": str(report.scope.emulated)} for report in (old, new))
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return [f"  {name}: {before.get(name, '(none)')} -> {after.get(name, '(none)')}" for name in changed]


def main(options: Namespace) -> int:
    old, new = read_report(options.old), read_report(options.new)
    if not old.results:
        raise BadInput(f"{options.old} has no results to compare with: give the report of a run that finished")
    found = Baseline.of(old, str(options.old)).compare(new)
    new = replace(new, baseline=found)
    parts = [_answer(new, found, old.environment.get("gpu") == new.environment.get("gpu")), *summary.findings(new)]
    if unchanged := [cause.name for cause in causes_of(new) if not cause.is_news]:
        parts.append(f"Failing as before: {', '.join(unchanged)}")
    if found.not_selected:
        parts.append(f"The new run did not select {counted(found.not_selected, 'case')} of the old one.")
    if new.scope.recipe:
        names = sorted({result.cause for result in new.failures() if not out_of_reach(result, new.scope)})
        parts.append(f"Failures that {new.scope.recipe} can reach: {', '.join(names) or 'none'}")
    if found.speeds:
        lines = [f"  {summary.short(c.id)}: {c.old:g} -> {c.new:g} {c.name}" for c in found.speeds]
        parts.append("\n".join(["Speed", *lines]))
    differences = _differences(old, new)
    parts.append("\n".join(["What differs", *differences]) if differences else "Build and machine are the same.")
    parts.append(f"The new run was for {new.scope.target}{', emulated' if new.scope.emulated else ''}.")
    if new.scope.is_narrowed:
        parts[-1] += f" It had only some cases: {new.scope.selection or ' '.join(new.scope.paths)}"
    print("\n\n".join(parts))
    return EXIT_CODES[new.verdict]
