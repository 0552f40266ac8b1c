"""A report's files."""

import json
from pathlib import Path

from tqconf.outcomes import BadInput
from tqconf.report import html, markdown
from tqconf.report.model import Report
from tqconf.userfiles import SCHEMA, read_text, replace_file, validate

MOST_REPORT_MIB = 32


def write_report(report: Report, folder: Path) -> None:
    contents = {
        "report.json": json.dumps({"schema": SCHEMA, **report.to_dict()}, indent=1, allow_nan=False) + "\n",
        "report.md": markdown.render(report),
        "report.html": html.render(report),
    }
    for name, content in contents.items():
        replace_file(folder / name, content)


def report_file(path: Path) -> Path:
    """A report can be named by its folder."""
    return path / "report.json" if path.is_dir() else path


def parse_report(text: str, path: Path) -> Report:
    """Keys that a later release added under the same schema are passed over."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a whole report.json: {error}") from None
    if not isinstance(data, dict) or "schema" not in data:
        raise BadInput(f"{path} is not a report.json: it has no schema")
    report = validate(Report, data, path)
    if "results" not in data or "name" not in report.subject:
        raise BadInput(f"{path} is not a whole report.json: it has no results, or no subject")
    return report


def read_report(path: Path) -> Report:
    path = report_file(path)
    return parse_report(read_text(path, MOST_REPORT_MIB), path)
