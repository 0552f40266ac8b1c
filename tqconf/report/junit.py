"""Make a JUnit file agree with a report's verdict."""

from pathlib import Path
from xml.etree import ElementTree

from tqconf.report.model import Report
from tqconf.text.output import redacted
from tqconf.text.user_files import replace_file

_TAGS = {"failed": "failure", "error": "error", "skipped": "error", "unsupported": "skipped"}
_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def _add_case(suite: ElementTree.Element, name: str, tag: str | None, message: str) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname="tqconf", name=name)
    if tag:
        ElementTree.SubElement(case, tag, message=redacted(message))
    for count in filter(None, ["tests", _COUNTS.get(tag or "")]):
        suite.set(count, str(int(suite.get(count, "0")) + 1))


def _write_with_questions(root: ElementTree.Element, report: Report, path: Path) -> None:
    """Add what rules out a pass, and belongs to no case, as errors."""
    questions = [f"{one.found} To settle it: {one.to_settle}" for one in report.why_inconclusive()]
    for number, message in enumerate([*report.problems, *questions], 1):
        _add_case(next(root.iter("testsuite")), f"open question {number}", "error", message)
    replace_file(path, ElementTree.tostring(root, encoding="unicode"))


def add_open_questions(report: Report, path: Path) -> None:
    """Add them to the file that pytest wrote."""
    _write_with_questions(ElementTree.parse(path).getroot(), report, path)


def write_junit(report: Report, path: Path) -> None:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="tqconf", tests="0", failures="0", errors="0", skipped="0")
    for result in report.results:
        is_void = result.outcome == "failed" and report.tested_another_subject
        _add_case(suite, result.id, "error" if is_void else _TAGS.get(result.outcome), result.message)
    _write_with_questions(root, report, path)
