"""`report.md`: the report as people paste it into a bug report or a job summary."""

import html
import re
from collections.abc import Iterable, Sequence

from tqconf.report import summary, tables
from tqconf.report.causes import Cause, broken_requirement, causes_of, counted, tally
from tqconf.report.fitting import Page, Part, left_out, size
from tqconf.report.model import Report, Result, Scope

COMMENT_LIMIT = 65_536  # GitHub's, in characters. The page keeps to it in bytes, so no way of counting gives more.
NOTE_ROOM = 500  # for the sentence that says what was left out
LONGEST_TEXT = 1_500
LONGEST_SPAN = 200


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


def _cut(text: str, length: int = LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[:length]} [{len(text) - length} more characters in report.html]"


def _fold(title_html: str, body: str) -> str:
    return f"<details><summary>{title_html}</summary>\n\n{body}\n\n</details>"


def _table_part(noun: str, title: str, rows: tables.Rows) -> Part:
    """Return a section for a table of the suite's own words, whose first row is the header."""
    cells = [[_words(_cut(cell)) for cell in row] for row in rows]
    return Part(noun, cells[1:], lambda kept: f"## {title}\n\n{table(cells[0], kept)}")


def _fault(cause: Cause) -> str:
    name = _span(_cut(cause.name, LONGEST_SPAN))
    title = f"[{name}]({cause.link})" if cause.link else name
    lines = [f"- **{title}** ({', '.join([*cause.marks, cause.extent])}): {_words(_cut(cause.users_see))}"]
    if not cause.is_named and cause.cases[0].message.strip():
        lines.append(f"Found: {_span(_cut(cause.cases[0].message, LONGEST_SPAN))}")
    lines += [f"Reached with: {_words(_cut(cause.settings))}", f"Workaround: {_words(cause.workaround)}"]
    return "\n  - ".join(lines)


def _faults(causes: list[Cause]) -> Part:
    """Return the opening: all names in one paragraph, which fits any screen, and then an entry for each."""

    def frame(kept: list[Cause]) -> str:
        names = ", ".join(_span(_cut(cause.name, LONGEST_SPAN)) for cause in kept)
        return "\n".join([f"**{tally(causes)}:** {names}", "", *map(_fault, kept)])

    return Part("faults", causes, frame)


def _cases(cause: Cause, scope: Scope) -> Part:
    first = cause.cases[0]
    name = html.escape(" ".join(_cut(cause.name, LONGEST_SPAN).split()))
    title = f"<code>{name}</code>: {cause.extent}"
    head = f"{broken_requirement(first)}\nrerun: {summary.rerun_command(first.id, scope)}"

    def frame(kept: list[Result]) -> str:
        told = [f"{result.id}\n  {summary.evidence(cause, result)}" for result in kept]
        shown = f", {len(kept)} shown" if len(kept) < len(cause.cases) else ""
        return _fold(title + shown, block("\n\n".join(map(_cut, [head, *told]))))

    return Part("failed cases", cause.cases, frame)


def _about(report: Report) -> Part:
    rows = [[code(_cut(name)), code(_cut(value))] for name, value in tables.about(report).items()]
    return Part("facts about the machine", rows, lambda kept: f"## Subject and machine\n\n{table(['', ''], kept)}")


def _observations(report: Report) -> Part:
    rows = [
        [code(_cut(case)), "; ".join(code(_cut(f"{name}: {value}")) for name, value in facts.items())]
        for case, facts in tables.observations(report).items()
    ]

    def frame(kept: tables.Rows) -> str:
        return f"## Observations\n\n{_fold(counted(len(kept), 'case'), table(['Case', 'Observed'], kept))}"

    return Part("observations", rows, frame)


def render(report: Report) -> str:
    """Return the page. What does not fit a GitHub comment is left out, the least important first, and counted."""
    causes = causes_of(report)
    title = f"# TurboQuant conformance: {report.verdict}\n\n{block(_cut(summary.headline(report)))}"
    faults = _faults(causes)
    cases = [_cases(cause, report.scope) for cause in causes]
    notices = Part("notices", summary.notices(report), lambda kept: block("\n\n".join(map(_cut, kept))))
    remarks = Part("remarks", summary.remarks(report), lambda kept: block("\n".join(map(_cut, kept))))
    requirements = _table_part("requirements", "Requirements", tables.by_requirement(report))
    support = _table_part("models", "Support by model", tables.support(report))
    about = _about(report)
    observations = _observations(report)

    page = Page(room=COMMENT_LIMIT - size(title) - NOTE_ROOM)
    page.fill([faults], most=40)
    page.fill([notices, remarks], most=5)
    page.fill([about], most=20)
    page.fill(cases[: faults.kept], most=1)
    page.fill([faults, requirements, support, remarks, about, notices])
    page.fill(cases[: faults.kept], most=5)
    page.fill(cases[: faults.kept])
    page.fill([observations])

    parts = [faults, notices, *cases, remarks, requirements, support, about, observations]
    texts = [title, *(part.text for part in parts if part.text)]
    if missing := ", ".join(f"{count} {noun}" for noun, count in left_out(parts).items()):
        texts.append(f"**Left out, to fit a GitHub comment:** {missing}. `report.html` and `report.json` have them.")
    return "\n\n".join(texts) + "\n"
