"""What every format tells of a deployment that `tqconf check` has judged, beside its faults."""

from tqconf.report.model import Remedy, Report
from tqconf.spec.catalog import faults

LIMITS = (
    "The verdict is on how the build handles the cache with these settings. No weight is read, so it says nothing of "
    "the checkpoint's quality or speed"
)


def _fact(report: Report, name: str) -> str:
    return next((result.facts[name] for result in report.results if name in result.facts), "")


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
    if not report.deployment.remedies:
        return "No change that was tried mends it. Follow what each fault above says."
    best, *others = report.deployment.remedies
    result = "mends these failures" if best.still_open else "makes it safe"
    lines = [
        f"The smallest change that {result} ({best.cases_passed} cases pass with it):",
        str(report.deployment.diff),
        *_cost(best),
        *(["\nThese were verified too:"] if others else []),
    ]
    for remedy in others:
        lines += [f"  {remedy.change}", *(f"    {line}" for line in _cost(remedy))]
    return "\n".join(lines)
