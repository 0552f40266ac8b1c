"""The plots of `report.html`, as points in a frame whose sides run from 0 to 1."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

from tqconf.report.model import Report
from tqconf.report.summary import short
from tqconf.spec.catalog import requirements

DECADES = 3  # shown on each side of the limit


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    hint: str
    style: str = ""


@dataclass(frozen=True)
class Plot:
    title: str
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    lines: dict[str, list[Point]] = field(default_factory=dict)
    dots: list[Point] = field(default_factory=list)


def _errors(report: Report) -> Plot | None:
    """Plot the cases whose measurement is an error with an upper limit."""
    judged = []
    for result in report.results:
        if result.limit and not result.speeds and not result.is_served:
            ratio = math.inf if result.measured is None else result.measured / result.limit
            if 0 < ratio != 1 and (ratio > 1) == (result.outcome == "failed"):
                judged.append((result, ratio))
    present = {str(result.requirement) for result, _ in judged}
    columns = [*(id for id in requirements() if id in present), *sorted(present - requirements().keys())]
    x_ticks = {id: (index + 0.5) / len(columns) for index, id in enumerate(columns)}
    dots = []
    for index, (result, ratio) in enumerate(judged):
        x = x_ticks[str(result.requirement)] + (index % 7 - 3) / (12 * len(columns))
        y = min(max(0.5 + math.log10(ratio) / (2 * DECADES), 0), 1)
        dots.append(Point(x, y, f"{short(result.id)}: {ratio:.2g} of its limit", result.outcome))
    y_ticks = {"0.001": 0, "0.01": 1 / 6, "0.1": 2 / 6, "limit": 0.5, "10": 4 / 6, "100": 5 / 6, "1000+": 1}
    return Plot("Error over its limit", x_ticks, y_ticks, dots=dots) if dots else None


def _speeds(title: str, lines: dict[str, dict[float, float]]) -> Plot:
    xs = sorted({x for line in lines.values() for x in line})
    top = 1.1 * max(y for line in lines.values() for y in line.values()) or 1

    def across(x: float) -> float:
        return 0.03 + 0.94 * (x - xs[0]) / (xs[-1] - xs[0] or 1)

    x_ticks = {f"{x:g}": across(x) for x in xs[:: 1 + len(xs) // 12]}
    plot = Plot(title, x_ticks, y_ticks={f"{top * share:.0f}": share for share in (0, 0.25, 0.5, 0.75, 1)})
    for name, line in lines.items():
        plot.lines[name] = [Point(across(x), y / top, f"{name}: {y:g}") for x, y in sorted(line.items())]
    return plot


def _contexts(report: Report) -> Plot | None:
    comparison = report.deployment and report.deployment.comparison
    rows = [row for row in comparison.rows if row.longest_context] if comparison else []
    if not rows:
        return None
    top = 1.1 * max(row.longest_context or 0 for row in rows)
    x_ticks = {row.name: (index + 0.5) / len(rows) for index, row in enumerate(rows)}
    styles = {"yes": "passed", "no": "failed", "unsure": "incomplete"}
    dots = [
        Point(
            x_ticks[row.name], (row.longest_context or 0) / top, f"{row.longest_context:,} tokens", styles[row.starts]
        )
        for row in rows
    ]
    y_ticks = {f"{top * share / 1024:.0f}K": share for share in (0, 0.25, 0.5, 0.75, 1)}
    return Plot("Longest context by type of cache", x_ticks, y_ticks, dots=dots)


def plots(report: Report) -> list[Plot]:
    by_run = []
    by_depth: dict[str, dict[str, dict[float, float]]] = defaultdict(lambda: defaultdict(dict))
    for result in report.results:
        if not result.series.get("tested"):
            continue
        facts = result.facts
        label = f"{facts['recipe']}, {facts['workload']}" if "workload" in facts else short(result.id)
        runs = {name: {float(i): y for i, y in enumerate(ys, 1)} for name, ys in result.series.items()}
        by_run.append(_speeds(f"Tokens/s by run: {label}", runs))
        if facts.get("workload", "").endswith(" x1"):
            for name, rates in result.series.items():
                by_depth[facts["recipe"]][name][float(facts["prompt tokens"])] = median(rates)
    depths = [
        _speeds(f"Tokens/s by prompt tokens: {recipe}", lines)
        for recipe, lines in by_depth.items()
        if any(len(line) > 1 for line in lines.values())
    ]
    return [plot for plot in (_contexts(report), _errors(report), *depths, *by_run) if plot]
