"""`report.md`: the report as people paste it into a bug report or a job summary."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tqconf.catalog import requirements
from tqconf.report import summary
from tqconf.report.model import Report


def _ticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def block(text: str) -> str:
    """Text from a log or a model stays text, whatever it contains."""
    fence = _ticks(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def code(text: str) -> str:
    """The same, inside a table cell."""
    text = " ".join(text.split()).replace("|", "\\|")
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _by_requirement(report: Report) -> str:
    outcomes: dict[str | None, Counter[str]] = defaultdict(Counter)
    for result in report.results:
        outcomes[result.requirement][result.outcome] += 1
    rows = [
        [id, requirement.must, ", ".join(f"{count} {outcome}" for outcome, count in outcomes[id].items())]
        for id, requirement in requirements().items()
        if id in outcomes
    ]
    return table(["Id", "Requirement", "Cases"], rows) if rows else ""


def _support(report: Report) -> str:
    """Model by preset, from the cases that plan a model's cache. The worst of a cell's cases counts."""
    order = ["works", "not run", "refused", "wrong", "crashes"]
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for result in report.results:
        if {"model", "preset"} <= result.facts.keys():
            if result.outcome == "failed":
                word = {"crash": "crashes", "refused": "refused"}.get(result.symptom or "", "wrong")
            else:
                word = {"passed": "works", "unsupported": "refused"}.get(result.outcome, "not run")
            row, preset = cells[result.facts["model"]], result.facts["preset"]
            row[preset] = max(word, row.get(preset, word), key=order.index)
    presets = sorted({preset for row in cells.values() for preset in row})
    rows = [[model, *(row.get(preset, "not run") for preset in presets)] for model, row in sorted(cells.items())]
    return table(["Model", *presets], rows) if rows else ""


def _measurements(report: Report) -> str:
    rows = [
        [
            code(result.id.partition("::")[2]),
            "; ".join(f"{name}: {code(value)}" for name, value in result.facts.items()),
        ]
        for result in report.results
        if result.facts
    ]
    return (
        f"<details><summary>{len(rows)} cases</summary>\n\n{table(['Case', 'Observed'], rows)}\n\n</details>"
        if rows
        else ""
    )


def render(report: Report) -> str:
    about = {**report.subject, **report.environment, "selection": report.scope.selection or "default"}
    details = summary.text(report)
    sections = {
        "Requirements": _by_requirement(report),
        "Cache planning by model": _support(report),
        "Subject and machine": table(["", ""], ([name, code(value)] for name, value in about.items())),
        "Observations": _measurements(report),
    }
    parts = [f"# TurboQuant conformance: {report.verdict}", block(f"{summary.headline(report)}\n\n{details}".strip())]
    parts += [f"## {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join(parts) + "\n"
