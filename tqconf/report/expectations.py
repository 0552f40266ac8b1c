"""The expectations file: a baseline that lists only exceptions, for people to review and comment on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import tomlkit

from tqconf.report.baseline import Baseline, ExpectedFailure
from tqconf.report.files import MOST_REPORT_MIB, parse_report, report_file
from tqconf.report.migrate import upgrade_expectations
from tqconf.report.model import Report
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import Section, parse_toml, read_text, replace_file, spelled, validate

SCHEMA = 2
_NEW_FILE = f"""\
# What is known to go wrong. Every other case must pass. `tqconf baseline REPORT` updates this, and keeps comments.
schema = {SCHEMA}
"""


class _Expected(Section):
    fails: str | None = None
    signature: str = ""
    measured: float | None = None
    refused: bool = False

    @pydantic.model_validator(mode="after")
    def _one_outcome(self) -> "_Expected":
        if bool(self.fails) == self.refused:
            raise ValueError("give either `fails` or `refused`")
        return self


class _ExpectationsFile(Section):
    seed: int = 0
    card: str = ""
    left_out: list[str] = []  # noqa: RUF012
    made_for: dict[str, str] = {}  # noqa: RUF012
    cases: dict[str, _Expected] = {}  # noqa: RUF012
    speeds: dict[str, dict[str, float]] = {}  # noqa: RUF012


def _parse(text: str, path: Path) -> tuple[tomlkit.TOMLDocument, _ExpectationsFile]:
    """Return a file as a document that keeps its comments, and as checked values."""
    document = parse_toml(text, path)
    validate(_ExpectationsFile, document.unwrap(), path, SCHEMA)
    upgrade_expectations(document)
    return document, validate(_ExpectationsFile, document.unwrap(), path, SCHEMA)


def load_baseline(path: Path) -> Baseline:
    """Read a baseline from a report, its folder, or an expectations file."""
    path = report_file(path)
    text = read_text(path, MOST_REPORT_MIB)
    if text.lstrip().startswith("{"):
        report = parse_report(text, path)
        if not report.results:
            raise BadInput(f"{path} cannot be a baseline, since no case ran: give the report of a run that finished")
        return Baseline.of(report, path.name)
    _, file = _parse(read_text(path), path)
    cases = {case.lower(): entry for case, entry in file.cases.items()}
    return Baseline(
        path.name,
        seed=file.seed,
        gpu=file.card,
        failed={
            case: ExpectedFailure(entry.fails, entry.signature, entry.measured)
            for case, entry in cases.items()
            if entry.fails
        },
        refused={case for case, entry in cases.items() if entry.refused},
        speeds={case.lower(): speeds for case, speeds in file.speeds.items()},
        left_out={name.lower() for name in file.left_out},
        made_for={name.lower(): value for name, value in file.made_for.items()},
    )


def _update(document: Any, name: str, entries: Mapping[str, Mapping[str, object]], settled: set[str]) -> None:
    """Put the entries into a table, and drop the other `settled` cases from it. A comment outlives its entry."""
    if not entries and spelled(document, name) not in document:
        return
    table = document.setdefault(spelled(document, name), tomlkit.table())
    for key in [key for key in table if key.lower() in settled - entries.keys()]:
        comment = table.item(key).trivia.comment.lstrip("# ")
        del table[key]
        if comment:
            table.add(tomlkit.comment(f"{comment} ({key.partition('::')[2]}, no longer listed)"))
    for case, fields in entries.items():
        if table.get(key := spelled(table, case)) != fields:
            entry = tomlkit.inline_table()
            entry.update(fields)
            table[key] = entry


def _entry(failure: ExpectedFailure) -> dict[str, object]:
    fields = {"fails": failure.name, "signature": failure.signature or None, "measured": failure.measured}
    return {key: value for key, value in fields.items() if value is not None}


def write_expectations(report: Report, path: Path) -> Baseline:
    """Write or update an expectations file. Entries for cases that the report did not judge stay as they are."""
    settled = {result.id for result in report.results if result.outcome not in ("error", "skipped")}
    if not settled:
        raise BadInput("no case of this report was judged: give the report of a run that finished")
    document, old = _parse(read_text(path) if path.exists() else _NEW_FILE, path)
    new = Baseline.of(report, path.name)
    left_out = new.left_out | set(old.left_out if report.scope.deselected or report.scope.paths else ())
    settings = {"seed": new.seed, "card": new.gpu, "left_out": sorted(left_out), "made_for": new.made_for}
    for key, value in settings.items():
        if value != getattr(old, key):
            document[spelled(document, key)] = value
    cases: dict[str, dict[str, object]] = {
        case: _entry(failure) for case, failure in sorted(new.failed.items(), key=lambda item: str(item[1]))
    }
    _update(document, "cases", cases | {case: {"refused": True} for case in sorted(new.refused)}, settled)
    _update(document, "speeds", new.speeds, settled)
    replace_file(path, tomlkit.dumps(document))
    return load_baseline(path)
