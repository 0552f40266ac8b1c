"""Write and read a report's files."""

import json
from contextlib import suppress
from pathlib import Path

import jinja2

from tqconf.report import causes, markdown, summary, tables
from tqconf.report.migrate import upgrade_report
from tqconf.report.model import Report
from tqconf.report.plots import plots
from tqconf.text.bad_input import BadInput
from tqconf.text.output import redacted
from tqconf.text.user_files import SCHEMA, parse_json, read_text, replace_file, validate

MOST_REPORT_MIB = 32


def _html(report: Report) -> str:
    """Render one page that needs no network and runs no script."""
    source = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(report=report, causes=causes, summary=summary, tables=tables, plots=plots(report))


def write_report(report: Report, folder: Path) -> None:
    """Write all three files without secrets, or none of them."""
    report = redacted(report)
    try:
        replace_file(folder / "report.md", markdown.render(report))
        replace_file(folder / "report.html", _html(report))
        text = json.dumps({"schema": SCHEMA, **report.to_dict()}, indent=1, allow_nan=False)
        replace_file(folder / "report.json", f"{text}\n")
    except BadInput:
        remove_report(folder)
        raise


def remove_report(folder: Path) -> None:
    for kind in ("json", "md", "html"):
        with suppress(OSError):  # a folder that cannot be changed is reported when the new report is written
            (folder / f"report.{kind}").unlink()


def report_file(path: Path) -> Path:
    """Return the path of report.json, which a user may also name by its folder."""
    return path / "report.json" if path.is_dir() else path


def parse_report(text: str, path: Path) -> Report:
    """Parse a report.json. Keys that a later release added under the same schema are passed over."""
    try:
        data = parse_json(text, path)
    except ValueError as error:
        raise BadInput(f"{path} is not a whole report.json: {error}") from None
    if not isinstance(data, dict) or "schema" not in data:
        raise BadInput(f"{path} is not a report.json, since it has no schema: give a folder that --tq-report wrote")
    report = validate(Report, data, path)
    if "results" not in data or "name" not in report.subject:
        raise BadInput(f"{path} is not a whole report.json: it has no results, or no subject")
    upgrade_report(report, data)
    return report


def read_report(path: Path) -> Report:
    path = report_file(path)
    return parse_report(read_text(path, MOST_REPORT_MIB), path)
