"""`report.md`: the report as people paste it into a bug report or a job summary."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tqconf.report import summary, tables
from tqconf.report.causes import Cause, broken_requirement, causes_of, counted, tally
from tqconf.report.model import Report, Scope

T = TypeVar("T")
COMMENT_LIMIT = 65_536  # GitHub's, in characters. The page keeps to it in bytes, so no way of counting gives more.
LONGEST_NAME = 200


@dataclass(frozen=True)
class Detail:
    """How much a page shows at most. None stands for all."""

    faults: int | None
    cases: int | None  # of each fault
    rows: int | None  # of each other list or table
    observations: int | None
    text_bytes: int


FULL = Detail(faults=None, cases=None, rows=None, observations=None, text_bytes=1_500)
SHORT = Detail(faults=30, cases=3, rows=100, observations=0, text_bytes=500)
# This fits whatever the report holds. Escaping at most triples a text, so a fault takes under 3 KB and a row under 2.
BRIEF = Detail(faults=12, cases=0, rows=4, observations=0, text_bytes=150)


def _ticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def block(text: str, language: str = "text") -> str:
    """Return a code block, in which text from a log or a model stays text whatever it contains."""
    fence = _ticks(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _span(text: str) -> str:
    """Return inline code, on one line."""
    text = " ".join(text.split())
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def code(text: str) -> str:
    """Return inline code that is safe inside a table cell."""
    return _span(text).replace("|", "\\|")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _words(text: str) -> str:
    """Return the suite's own words as one line with no markup. A subject's words go into `code` or `block`."""
    return re.sub(r"[\\`*\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _fold(title_html: str, body: str) -> str:
    return f"<details><summary>{title_html}</summary>\n\n{body}\n\n</details>"


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


class _Page:
    """Renders a report at one level of detail, and counts what it leaves out."""

    def __init__(self, detail: Detail) -> None:
        self._detail = detail
        self._left_out: Counter[str] = Counter()

    def _first(self, most: int | None, items: list[T], noun: str) -> list[T]:
        self._left_out[noun] += len(items) - len(items[:most])
        return items[:most]

    def _cut(self, text: str, most_bytes: int = FULL.text_bytes) -> str:
        kept = _bytes(text)[: min(most_bytes, self._detail.text_bytes)].decode(errors="ignore")
        return text if len(kept) == len(text) else f"{kept} [{len(text) - len(kept)} more characters in report.html]"

    def _name(self, text: str) -> str:
        return _span(self._cut(text, LONGEST_NAME))

    def _fault(self, cause: Cause) -> str:
        title = f"[{self._name(cause.name)}]({cause.link})" if cause.link else self._name(cause.name)
        lines = [f"- **{title}** ({', '.join([*cause.marks, cause.extent])}): {_words(self._cut(cause.users_see))}"]
        if not cause.is_named and cause.cases[0].message.strip():
            lines.append(f"Found: {self._name(cause.cases[0].message)}")
        lines += [f"Reached with: {_words(self._cut(cause.settings))}", f"Workaround: {_words(cause.workaround)}"]
        if cause.patch:
            lines.append(f"Patch: {self._name(cause.patch)}")
        return "\n  - ".join(lines)

    def _opening(self, causes: list[Cause], shown: list[Cause]) -> str:
        """Return all names in one paragraph, which fits any screen, and then an entry for each fault."""
        names = ", ".join(self._name(cause.name) for cause in shown)
        return "\n".join([f"**{tally(causes)}:** {names}", "", *map(self._fault, shown)]) if shown else ""

    def _cases(self, cause: Cause, scope: Scope) -> str:
        if not (shown := self._first(self._detail.cases, cause.cases, "failed cases")):
            return ""
        name = html.escape(" ".join(self._cut(cause.name, LONGEST_NAME).split()))
        title = f"<code>{name}</code>: {cause.extent}" + (f", {len(shown)} shown" if shown != cause.cases else "")
        head = f"{broken_requirement(shown[0])}\nrerun: {summary.rerun_command(shown[0], scope)}"
        told = [f"{result.id}\n  {summary.evidence(cause, result)}" for result in shown]
        return _fold(title, block("\n\n".join(map(self._cut, [head, *told]))))

    def _texts(self, texts: list[str], noun: str, separator: str) -> str:
        shown = self._first(self._detail.rows, texts, noun)
        return block(separator.join(map(self._cut, shown))) if shown else ""

    def _table(self, title: str, rows: tables.Rows, noun: str) -> str:
        """Return a section for a table of the suite's own words, whose first row is the header."""
        if not (shown := self._first(self._detail.rows, rows[1:], noun)):
            return ""
        columns = len(self._first(self._detail.rows, rows[0], "columns"))
        header, *cells = [[_words(self._cut(cell)) for cell in row[:columns]] for row in [rows[0], *shown]]
        return f"## {title}\n\n{table(header, cells)}"

    def _about(self, report: Report) -> str:
        shown = self._first(self._detail.rows, list(tables.about(report).items()), "facts about the machine")
        rows = [[code(self._cut(text)) for text in row] for row in shown]
        return f"## Subject and machine\n\n{table(['', ''], rows)}"

    def _observations(self, report: Report) -> str:
        shown = self._first(self._detail.observations, list(tables.observations(report).items()), "observations")
        rows = [
            [code(self._cut(case)), "; ".join(code(self._cut(f"{name}: {value}")) for name, value in facts.items())]
            for case, facts in shown
        ]
        folded = _fold(counted(len(rows), "case"), table(["Case", "Observed"], rows))
        return f"## Observations\n\n{folded}" if rows else ""

    def render(self, report: Report) -> str:
        causes = causes_of(report)
        shown = self._first(self._detail.faults, causes, "faults")
        self._left_out["failed cases"] += sum(len(cause.cases) for cause in causes[len(shown) :])
        sections = [
            f"# TurboQuant conformance: {report.verdict}",
            block(self._cut(summary.headline(report))),
            self._opening(causes, shown),
            self._texts(summary.notices(report), "notices", "\n\n"),
            *(self._cases(cause, report.scope) for cause in shown),
            self._texts(summary.remarks(report), "remarks", "\n"),
            self._table("Requirements", tables.by_requirement(report), "requirements"),
            self._table("Support by model", tables.support(report), "models"),
            self._about(report),
            self._observations(report),
        ]
        if missing := ", ".join(f"{count} {noun}" for noun, count in self._left_out.items() if count):
            sections.append(f"**Left out, to fit a GitHub comment:** {missing}. `report.html` has them.")
        return "\n\n".join(filter(None, sections)) + "\n"


def render(report: Report) -> str:
    """Return the page at the highest level of detail that fits a GitHub comment."""
    for detail in (FULL, SHORT):
        if len(_bytes(page := _Page(detail).render(report))) <= COMMENT_LIMIT:
            return page
    return _Page(BRIEF).render(report)
