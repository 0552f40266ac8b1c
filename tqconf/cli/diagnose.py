"""`tqconf diagnose LOG`"""

import json
import shlex
import sys
from argparse import Namespace
from typing import Any

from tqconf.core.errors import BadInput
from tqconf.diagnosis import Diagnosis, Finding, diagnose

SHOWN_LINES = 40


def _fields(finding: Finding) -> dict[str, Any]:
    fault = finding.fault
    known = {"fault": fault.slug, "summary": fault.summary, "link": fault.link or None, "workaround": fault.workaround}
    return known | {"case": fault.case and f"suites/{fault.case}", "line": finding.line, "text": finding.text}


def _to_dict(found: Diagnosis) -> dict[str, Any]:
    status = "known" if found.cause else "unknown" if found.failure or found.of_kind("echo") else "clean"
    return {
        "schema": 1,
        "status": status,
        "cause": found.cause and _fields(found.cause),
        "others": [_fields(f) for f in found.findings if f is not found.cause and f.fault.kind != "benign"],
        "benign": [_fields(finding) for finding in found.of_kind("benign")],
        "first_error": found.failure and {"line": found.failure.line, "text": "\n".join(found.failure.lines)},
    }


def _explain(title: str, finding: Finding) -> str:
    fault = finding.fault
    lines = [f"{title}: {fault.slug}  {fault.link}".strip(), fault.summary, f"line {finding.line}: {finding.text}"]
    lines.append(f"workaround: {fault.workaround}")
    if fault.case:
        lines.append(f"confirm:    {shlex.join(['tqconf', 'repro', fault.slug])}   (suites/{fault.case})")
    return "\n  ".join(lines)


def _text(found: Diagnosis) -> str:
    parts = []
    if found.cause:
        parts.append(_explain("Root cause", found.cause))
    elif found.failure:
        lines = found.failure.lines
        shown = lines if len(lines) <= SHOWN_LINES else [lines[0], "  ...", *lines[2 - SHOWN_LINES :]]
        parts.append("\n".join([f"The cause is unknown. The first error is at line {found.failure.line}:", "", *shown]))
    elif found.of_kind("echo"):
        parts.append("The cause is unknown.")
    for finding in found.findings:
        if finding.fault.kind == "echo" and found.cause:
            parts.append(f"Line {finding.line} is most likely a consequence: {finding.text}")
        elif finding is not found.cause and finding.fault.kind != "benign":
            parts.append(_explain("Also" if found.cause else "A hint", finding))
    return "\n\n".join(parts) or "No error found."


def main(options: Namespace) -> int:
    if options.log == "-" and sys.stdin.isatty():
        raise BadInput("name a log, or pipe one in")
    try:
        with sys.stdin.buffer if options.log == "-" else open(options.log, "rb") as log:
            found = diagnose(log)
    except OSError as error:
        raise BadInput(f"cannot read {options.log}: {error.strerror}") from None
    fields = _to_dict(found)
    print(json.dumps(fields, indent=1) if options.json else _text(found))
    return 0 if fields["status"] == "clean" else 1
