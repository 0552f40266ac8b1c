"""Writing a report's files."""

import json
from pathlib import Path

from tqconf.report import markdown
from tqconf.report.model import Report


def write_report(report: Report, folder: Path) -> None:
    """Each file is replaced whole, so a reader never finds half of one."""
    folder.mkdir(parents=True, exist_ok=True)
    contents = {
        "report.json": json.dumps(report.to_dict(), indent=1, allow_nan=False) + "\n",
        "report.md": markdown.render(report),
    }
    for name, content in contents.items():
        draft = folder / f".{name}.tmp"
        draft.write_text(content, encoding="utf-8", errors="replace")
        draft.replace(folder / name)
