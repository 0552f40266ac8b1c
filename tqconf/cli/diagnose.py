"""`tqconf diagnose LOG`"""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from tqconf.diagnosis import Diagnosis, diagnose
from tqconf.diagnosis.errors import Kind
from tqconf.diagnosis.origin import ENGINES
from tqconf.diagnosis.signatures import Finding
from tqconf.diagnosis.silent_faults import silent_faults
from tqconf.diagnosis.timeline import FirstError
from tqconf.spec.catalog import faults
from tqconf.text.bad_input import BadInput

SHOWN_LINES = 40
LINES_AFTER = 3  # many an error gives its reason on the next lines


def _fields(finding: Finding) -> dict[str, Any]:
    fault = finding.fault
    known = {"fault": fault.slug, "summary": fault.summary, "link": fault.link or None, "workaround": fault.workaround}
    return known | {"case": fault.case and f"suites/{fault.case}", "line": finding.line, "text": finding.text}


def _error_fields(error: FirstError | None) -> dict[str, Any] | None:
    return {"line": error.line, "text": "\n".join(error.lines)} if error else None


def _to_dict(found: Diagnosis) -> dict[str, Any]:
    return {
        "schema": 1,
        "status": found.status,
        "engine": found.engine and found.engine.name,
        "cache_type": found.cache.type,
        "turboquant": found.cache.turboquant,
        "cause": found.cause and _fields(found.cause),
        "others": [_fields(f) for f in found.findings if f is not found.cause and f.fault.kind != "benign"],
        "if_turboquant": [_fields(finding) for finding in found.unproven],
        "benign": [_fields(finding) for finding in found.of_kind("benign")],
        "first_error": _error_fields(found.failure),
        "death": _error_fields(found.death),
        "earlier_error": _error_fields(found.earlier),
        "doubt": found.why_inconclusive,
        "silent_faults": silent_faults(found),
    }


def _explain(title: str, finding: Finding, found: Diagnosis) -> str:
    fault = finding.fault
    lines = [f"{title}: {fault.slug}  {fault.link}".strip(), fault.summary, f"line {finding.line}: {finding.text}"]
    whose = [f", for {engine.title}" for engine in ENGINES if engine.name == fault.engine and not found.engine]
    lines.append(f"workaround{''.join(whose)}: {fault.workaround}")
    may_be_turboquant = found.cache.turboquant or (fault.blames_turboquant and found.cache.turboquant is None)
    if fault.case and may_be_turboquant:  # every case runs TurboQuant
        lines.append(f"confirm:    {shlex.join(['tqconf', 'repro', fault.slug])}   (suites/{fault.case})")
    return "\n  ".join(lines)


def _origin(found: Diagnosis) -> str:
    engine = f"The log is from {found.engine.title}" if found.engine else "The log does not show its engine"
    if found.cache.type:
        ruled_out = "" if found.cache.turboquant else " TurboQuant is not in use."
        return f"{engine}. The cache type is {found.cache.type}.{ruled_out}"
    return f"{engine}. " + ("TurboQuant is in use." if found.cache.turboquant else "It does not show the cache type.")


def _beyond_the_log(found: Diagnosis, log: str) -> Iterator[str]:
    """Point to `tqconf check` where a server with this clean log may still answer wrongly."""
    silent = silent_faults(found)
    if silent:
        names = [f"{slug} on {target}" if (target := faults()[slug].target) else slug for slug in silent]
        yield (
            f"Its settings reach faults that give wrong answers and leave no line in a log: {', '.join(names)}.\n"
            f"To learn whether your build has them, run: tqconf check {'LOG' if log == '-' else shlex.quote(log)}"
        )
    elif silent is None:
        yield (
            "With TurboQuant, some settings give wrong answers and leave no line in a log. This log does not show its "
            "settings.\nGive the whole log, or the file that starts the server, to: tqconf check"
        )


def _paragraphs(found: Diagnosis, log: str = "-") -> Iterator[str]:
    if found.cause:
        yield _explain("The server is sick" if found.cause.is_sickness else "Root cause", found.cause, found)
    elif found.failure:
        lines = [*found.failure.lines, *[line for line in found.failure.after if line.strip()][:LINES_AFTER]]
        shown = lines if len(lines) <= SHOWN_LINES else [lines[0], "  ...", *lines[2 - SHOWN_LINES :]]
        yield "\n".join([f"The cause is unknown. The first error is at line {found.failure.line}:", "", *shown])
        if found.failure.kind is Kind.AFTERMATH:
            yield "That says only that something else has failed. Look in the whole log, and in those of the workers."
    elif found.of_kind("echo") or found.unproven:
        yield "The cause is unknown."
    elif found.why_inconclusive:
        yield (
            f"The cause is unknown. No line reports a failure, but {found.why_inconclusive}.\n"
            "Unless the server is still at work, it hangs or it died without a word. "
            "Its exit code tells which way: 137 is a kill, and 139 a segmentation fault."
        )
    else:
        yield "No error found."
    if found.earlier:
        error = found.earlier.lines[-1].strip()
        yield f"An earlier start had failed, at line {found.earlier.line}, which may have led to this: {error}"
    if found.death and all(error.line != found.death.line for error in (found.failure, found.earlier) if error):
        yield f"A process died at line {found.death.line}: {found.death.lines[-1]}"
    for finding in found.findings:
        if finding.fault.kind == "echo" and found.cause:
            yield f"Line {finding.line} is most likely a consequence: {finding.text}"
        elif finding is not found.cause and finding.fault.kind != "benign":
            yield _explain("Also" if found.cause else "A hint", finding, found)
    for finding in found.unproven:
        yield _explain("Only if TurboQuant is in use", finding, found)
    if found.status != "clean" or found.cache.type:
        yield _origin(found)
    yield from _beyond_the_log(found, log)


def main(options: Namespace) -> int:
    if options.log == "-" and sys.stdin.isatty():
        raise BadInput("name a log, or pipe one in")
    try:
        with sys.stdin.buffer if options.log == "-" else open(options.log, "rb") as log:
            found = diagnose(log)
    except OSError as error:
        raise BadInput(f"cannot read {options.log}: {error.strerror}") from None
    if not found.is_servers_log:
        name = "the input" if options.log == "-" else options.log
        raise BadInput(
            f"{name} is no server's log: it has no line of vLLM, llama.cpp or Lucebox. Was stderr saved too?"
        )
    print(json.dumps(_to_dict(found), indent=1) if options.json else "\n\n".join(_paragraphs(found, options.log)))
    return 0 if found.status == "clean" else 1
