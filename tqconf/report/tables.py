"""The tables of a report, as rows of plain text. The first row is the header."""

from collections import Counter, defaultdict

from tqconf.catalog import requirements
from tqconf.report.model import Report, Result
from tqconf.report.summary import short

Rows = list[list[str]]


def by_requirement(report: Report) -> Rows:
    outcomes: dict[str | None, Counter[str]] = defaultdict(Counter)
    for result in report.results:
        outcomes[result.requirement][result.outcome] += 1
    rows = [
        [id, requirement.must, ", ".join(f"{count} {outcome}" for outcome, count in outcomes[id].items())]
        for id, requirement in requirements().items()
        if id in outcomes
    ]
    return [["Id", "Requirement", "Cases"], *rows] if rows else []


def _word(result: Result) -> str:
    if result.outcome == "failed":
        return {"crash": "crashes", "refused": "refused"}.get(result.symptom or "", "wrong")
    return {"passed": "works", "unsupported": "refused"}.get(result.outcome, "not run")


def support(report: Report) -> Rows:
    """Model by preset: the worst of the cases that plan its cache and, if they pass, of those at its head size."""
    order = ["works", "not run", "refused", "wrong", "crashes"]
    served = {
        r.facts["head size"]: _word(r) for r in report.results if r.requirement == "ENG-12" and "head size" in r.facts
    }
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for result in report.results:
        if {"model", "preset"} <= result.facts.keys():
            word = (
                served.get(result.facts.get("head size", ""), "works") if result.outcome == "passed" else _word(result)
            )
            row, preset = cells[result.facts["model"]], result.facts["preset"]
            row[preset] = max(word, row.get(preset, word), key=order.index)
    presets = sorted({preset for row in cells.values() for preset in row})
    rows = [[model, *(row.get(preset, "not run") for preset in presets)] for model, row in sorted(cells.items())]
    return [["Model", *presets], *rows] if rows else []


def about(report: Report) -> dict[str, str]:
    scope = report.scope
    run = {
        "target": scope.target,
        "recipe": scope.recipe,
        "selection": scope.selection or "default",
        "seed": scope.seed,
    }
    return report.subject | report.environment | {name: str(value) for name, value in run.items() if value is not None}


def observations(report: Report) -> dict[str, dict[str, str]]:
    return {short(result.id): result.facts for result in report.results if result.facts}
