"""The tables of a report, as rows of plain text. The first row is the header."""

from collections import Counter, defaultdict

from tqconf.report.model import Report, Result
from tqconf.report.summary import short
from tqconf.spec.catalog import requirements

Rows = list[list[str]]
_CELL = {"model", "preset", "head size"}  # the facts that place a result in the table of support


def by_requirement(report: Report) -> Rows:
    rows = []
    for id, requirement in requirements().items():
        counts = Counter(result.outcome for result in report.results if result.requirement == id)
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        left_out = "; ".join(f"{name} ({why})" for name, why in report.scope.presets_left_out.get(id, {}).items())
        rows += [[id, requirement.must, outcomes, left_out]] if counts else []
    return [["Id", "Requirement", "Cases", "Presets left out"], *rows] if rows else []


def _word(result: Result) -> str:
    if result.outcome == "failed":
        return {"crash": "crashes", "refused": "refused"}.get(result.symptom or "", "wrong")
    return {"passed": "works", "unsupported": "refused"}.get(result.outcome, "not run")


def support(report: Report) -> Rows:
    """Tabulate model by preset: the worst of the cases that plan its cache and, if they pass, of its head size's."""
    order = ["works", "not run", "refused", "wrong", "crashes"]
    by_head_size = {r.facts["head size"]: _word(r) for r in report.results if r.facts.keys() & _CELL == {"head size"}}
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for result in report.results:
        if result.facts.keys() >= _CELL:
            word = by_head_size.get(result.facts["head size"], "works") if result.outcome == "passed" else _word(result)
            row = cells[result.facts["model"]]
            preset = result.facts["preset"]
            row[preset] = max(word, row.get(preset, word), key=order.index)
    presets = sorted({preset for row in cells.values() for preset in row})
    rows = [[model, *(row.get(preset, "not run") for preset in presets)] for model, row in sorted(cells.items())]
    return [["Model", *presets], *rows] if rows else []


def about(report: Report) -> dict[str, str]:
    scope = report.scope
    run = {"target": scope.target, "recipe": scope.recipe, "selection": scope.selection or "default"}
    known = {name: value for name, value in run.items() if value}
    return report.subject | report.environment | known | {"seed": str(scope.seed)}


def observations(report: Report) -> dict[str, dict[str, str]]:
    return {short(result.id): result.facts for result in report.results if result.facts}
