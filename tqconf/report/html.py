"""`report.html`: one file that needs no network and runs no script."""

from pathlib import Path

import jinja2

from tqconf.catalog import faults
from tqconf.report import summary, tables
from tqconf.report.model import Report
from tqconf.report.plots import plots


def render(report: Report) -> str:
    template = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        verdict=report.verdict,
        headline=summary.headline(report),
        findings=summary.findings(report),
        links={fault.slug: fault.link for fault in faults().values() if fault.link},
        remarks=summary.remarks(report),
        support=tables.support(report),
        plots=plots(report),
        requirements=tables.by_requirement(report),
        about=tables.about(report),
        observations=tables.observations(report),
    )
