"""`report.md`: the report as people paste it into a bug report or a job summary."""

import re
from collections.abc import Iterable, Sequence

from tqconf.report import summary, tables
from tqconf.report.model import Report


def _ticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def block(text: str) -> str:
    """Return a code block, in which text from a log or a model stays text whatever it contains."""
    fence = _ticks(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def code(text: str) -> str:
    """Return inline code that is safe inside a table cell."""
    text = " ".join(text.split()).replace("|", "\\|")
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _observations(report: Report) -> str:
    rows = [
        [code(case), "; ".join(code(f"{name}: {value}") for name, value in facts.items())]
        for case, facts in tables.observations(report).items()
    ]
    body = table(["Case", "Observed"], rows)
    return f"<details><summary>{len(rows)} cases</summary>\n\n{body}\n\n</details>" if rows else ""


def render(report: Report) -> str:
    plain = {"Requirements": tables.by_requirement(report), "Support by model": tables.support(report)}
    sections = {title: table(rows[0], rows[1:]) for title, rows in plain.items() if rows}
    about = [[code(name), code(value)] for name, value in tables.about(report).items()]
    sections |= {"Subject and machine": table(["", ""], about), "Observations": _observations(report)}
    details = f"{summary.headline(report)}\n\n{summary.text(report)}".strip()
    parts = [f"# TurboQuant conformance: {report.verdict}", block(details)]
    parts += [f"## {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join(parts) + "\n"
