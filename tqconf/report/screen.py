"""The report in a terminal. Its first screen is its end, so the list of faults comes last."""

import os
import textwrap
from pathlib import Path

from tqconf.report import summary
from tqconf.report.causes import Cause, causes_of, tally
from tqconf.report.model import Report

OTHER_ROWS = 8  # for the list's title, the report's path, the verdict and the next prompt, some of which wrap
LEAST_ROWS = 12
LEAST_COLUMNS = 60
NAME_COLUMNS = 28  # a longer name pushes only its own text aside


def _wrapped(start: str, text: str, columns: int, rows: int) -> list[str]:
    """Return `text` beside `start`, cut to this many rows."""
    lines = textwrap.wrap(
        text, max(columns - len(start), 10), max_lines=rows, placeholder="...", break_on_hyphens=False
    )
    return [(start if index == 0 else " " * len(start)) + line for index, line in enumerate(lines)]


def _listed(causes: list[Cause], columns: int, rows: int) -> list[str]:
    """List the faults with what users see, in as many words as there are rows for."""
    shown = causes if len(causes) <= rows else causes[: rows - 1]
    labels = [f"{cause.name} ({', '.join(cause.marks)})" if cause.marks else cause.name for cause in shown]
    width = min(max(map(len, labels)), NAME_COLUMNS)
    lines = []
    for cause, label in zip(shown, labels, strict=True):
        lines += _wrapped(f"  {label:<{width}}  ", cause.users_see, columns, rows // len(shown))
    return lines if shown == causes else [*lines, f"  and {len(causes) - len(shown)} more, above"]


def _overview(causes: list[Cause], screen: os.terminal_size) -> list[str]:
    columns = max(screen.columns, LEAST_COLUMNS)
    rows = max(screen.lines - OTHER_ROWS, LEAST_ROWS)
    news = [cause for cause in causes if cause.is_news]
    expected = ", ".join(cause.name for cause in causes if not cause.is_news)
    as_before = _wrapped("  as before: ", expected, columns, rows // 2)
    if not news:
        return [f"{tally(causes)}:", *as_before]
    offers = "workarounds and patches" if any(cause.patch for cause in news) else "workarounds"
    return [f"{tally(causes)} ({offers} above):", *_listed(news, columns, rows - len(as_before)), *as_before]


def render(report: Report, screen: os.terminal_size, page: Path | None = None) -> str:
    """Return all that comes before the verdict line. `page` is where the HTML report was written."""
    causes = causes_of(report)
    closing = _overview(causes, screen) if causes else []
    if page:
        closing.append(f"report: {page}")
    return "\n\n".join(filter(None, [summary.text(report), "\n".join(closing)]))
