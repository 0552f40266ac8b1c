"""What every format tells of a deployment that `tqconf check` has judged, beside its faults."""

from collections.abc import Iterable
from textwrap import shorten

from tqconf.report.causes import counted
from tqconf.report.model import CacheCost, CacheRow, FitFact, Remedy, Report, Result
from tqconf.spec.catalog import faults
from tqconf.spec.deployment import Limits

LIMITS = (
    "The verdict is on how the build handles the cache with these settings. No weight is read, so it says nothing of "
    "the checkpoint's quality or speed, which --compare measures"
)
COLUMNS = ["cache", "starts", "KiB a token", "longest context", "KL", "same top", "perplexity", "tokens/s", "when deep"]


def _fact(report: Report, name: str) -> str:
    return next((result.facts[name] for result in report.results if name in result.facts), "")


def fit_figure(results: Iterable[Result], name: str) -> int | None:
    return next((int(result.facts[name]) for result in results if name in result.facts), None)


def safe_limits(results: Iterable[Result]) -> Limits | None:
    """Return the limits with which a deployment fits. Of the cases that give some, the strictest holds."""
    names = FitFact.LONGEST_CONTEXT, FitFact.MOST_REQUESTS, FitFact.MEMORY_PERCENT
    found = [Limits(*(int(one.facts[name]) for name in names)) for one in results if names[0] in one.facts]
    return min(found, key=lambda limits: (limits.context, limits.memory_percent or 100), default=None)


def _capacity(report: Report) -> str:
    tokens, size = (fit_figure(report.results, name) for name in (FitFact.TOKENS, FitFact.TOKEN_BYTES))
    if tokens is None or size is None or not (limits := safe_limits(report.results)):
        return ""
    share = f", with --gpu-memory-utilization {limits.memory_percent / 100}" if limits.memory_percent else ""
    longest = f"The longest safe context is {limits.context:,} tokens{share}"
    return f"about {tokens:,} tokens of {size / 1024:.1f} KiB. {longest if limits.context else 'No context is safe'}"


def facts_of(report: Report) -> list[tuple[str, str]]:
    """Return what was judged, as names and texts. A report of another command has none."""
    if not (deployment := report.deployment):
        return []
    others = [faults()[slug] for slug in deployment.faults_not_reached if slug in faults()]
    of_the_weights = [f"{fault.slug} needs {fault.depends_on}" for fault in others if fault.depends_on]
    unreached = ", ".join(fault.slug for fault in others if not fault.depends_on)
    facts = [
        ("command", report.subject.get("command", "")),
        ("settings", _fact(report, "settings")),
        ("variables", report.subject.get("variables", "")),
        ("model", deployment.model),
        ("memory", _fact(report, "memory")),
        ("cache", _capacity(report)),
        *(("note", note) for note in deployment.notes),
        ("not reached", unreached and f"the build also has {unreached}"),
        ("limits", "; ".join([LIMITS, *of_the_weights]) if report.results else ""),
    ]
    return [(name, text) for name, text in facts if text]


def _cost(remedy: Remedy) -> list[str]:
    return [f"It gives up {remedy.gives_up}.", *(f"Still open: {question}" for question in remedy.still_open)]


def remedies_of(report: Report) -> str | None:
    """Return the changes that mend the deployment, if any were looked for."""
    if not report.deployment or report.deployment.remedies is None:
        return None
    further = ", ".join(report.deployment.faults_once_it_fits)
    behind = [f"With only enough room, it would fail with {further}."] if further else []
    if not report.deployment.remedies:
        return " ".join([*behind, "No change that was tried mends it. Follow what each fault above says."])
    best, *others = report.deployment.remedies
    result = "mends these failures" if best.still_open else "makes it safe"
    result += f" and keeps {best.keeps}" if best.keeps else ""
    lines = [
        *behind,
        f"The smallest change that {result} ({counted(best.cases_passed, 'case')} passed with it):",
        str(report.deployment.diff),
        *_cost(best),
        *(["\nThese were verified too:"] if others else []),
    ]
    for remedy in others:
        lines += [f"  {remedy.change}", *(f"    {line}" for line in _cost(remedy))]
    if untried := report.deployment.untried_changes:
        lines += [
            "\nThese may work too, and `tqconf check --all-changes` verifies them:",
            *(f"  {one}" for one in untried),
        ]
    return "\n".join(lines)


def _cells(row: CacheRow) -> list[str]:
    cost = row.cost or CacheCost()
    figures = [
        (row.token_bytes and row.token_bytes / 1024, ".1f"),
        (row.longest_context, ","),
        (cost.kl, ".2g"),
        (cost.same_top, ".1%"),
        (cost.perplexity_loss, "+.1%"),
        (cost.shallow_speed, ".0f"),
        (cost.deep_speed, ".0f"),
    ]
    starts = "no room" if row.starts == "no" and row.token_bytes else row.starts
    return [row.name, starts, *("" if figure is None else format(figure, form) for figure, form in figures)]


def _remark(row: CacheRow) -> str:
    """Return what a row's figures do not tell. That a context is too long shows in the figures."""
    return row.cost.remark if row.cost else row.why if row.token_bytes is None else ""


def comparison_of(report: Report) -> str | None:
    """Return the table of cache types, the reasons why some do not start, and the recommendation."""
    if not report.deployment or not (comparison := report.deployment.comparison):
        return None
    names, *columns = zip(COLUMNS, *map(_cells, comparison.rows), strict=True)
    padded = [[name.ljust(max(map(len, names))) for name in names]]
    padded += [[cell.rjust(max(map(len, column))) for cell in column] for column in columns if any(column[1:])]
    table = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    remarks = [f"{row.name}: {shorten(_remark(row), 300)}" for row in comparison.rows if _remark(row)]
    title = "Each type of cache, with your other settings. Contexts are estimated, with a long prompt's working memory:"
    choice = [comparison.recommendation]
    choice += ["Take either this or the change above, and check the file again."] if report.deployment.remedies else []
    return "\n".join([title, *table, "", *remarks, comparison.how_measured, "", *choice])
