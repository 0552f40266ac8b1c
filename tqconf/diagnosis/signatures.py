"""Find known faults in a log, by their `log` and `first_error` in `fixtures/faults.yaml`."""

import difflib
import re
from dataclasses import dataclass, replace
from itertools import islice

from tqconf.diagnosis.errors import TRACEBACK
from tqconf.diagnosis.reading import Line, Piece, squeeze
from tqconf.diagnosis.timeline import FirstError
from tqconf.spec.catalog import Fault, faults

_TRACEBACK = squeeze(TRACEBACK.encode())
_REASONS = re.compile(rb"([A-Z][A-Z_\d]{2,40})(?::|isnotvalidforthisconfiguration\.Reason:)\[([^\[\]]*)$")
_REFUSED_TYPE = re.compile(r"Unsupported cache type: (\S+).*?allowed values: ((?:\w+,\s+)*\w+)", re.DOTALL)
_TYPE_OF_A_FORK = re.compile(r"turbo\d(_tcq)?|tbqp?\d|t?q\d_\d")


@dataclass(frozen=True)
class Finding:
    fault: Fault
    line: int
    text: str
    position: int
    level: str | None = None
    is_sickness: bool = False  # the server reported no error


def _surroundings(piece: Piece, at: int) -> bytes:
    """Return the text from the start of the traceback, if this may lie in one, to a little past it."""
    start = piece.squeezed.rfind(_TRACEBACK, max(at - 2**15, 0), at)
    return piece.squeezed[start if start >= 0 else max(at - 2**10, 0) : at + 2**11]


def _evidence(piece: Piece, at: int, phrase: str) -> Line:
    """Return the line at this offset, joined with those that the phrase was wrapped onto."""
    first, *others = islice(piece.lines_from(at), 4)
    text = first.text
    while others and squeeze(phrase.encode()) not in squeeze(text.encode()):
        text += " " + others.pop(0).text.strip()
    return Line(first.number, text.strip(), first.level)


def _is_beside_the_point(piece: Piece, at: int) -> bool:
    """Tell whether this is among the reasons of another backend, or of TurboQuant's for a type that is not its own."""
    found = _REASONS.search(piece.squeezed[max(at - 2**9, 0) : at])
    return found is not None and (not found[1].endswith(b"TURBOQUANT") or b"kv_cache_dtype" in found[2])


def _find(piece: Piece, fault: Fault) -> Finding | None:
    for phrase, *others in fault.log:
        for at in piece.offsets(phrase):
            around = _surroundings(piece, at) if others or fault.log_frame else b""
            if not all(squeeze(other.encode()) in around for other in others):
                continue
            if fault.log_frame and _TRACEBACK in around and fault.log_frame.encode() not in around.lower():
                continue
            quiet = fault.kind != "benign" and next(piece.lines_from(at)).level in ("DEBUG", "INFO")
            if not quiet and not _is_beside_the_point(piece, at):
                line = _evidence(piece, at, phrase)
                return Finding(fault, line.number, line.text, piece.position + at, line.level)
    return None


class SignatureReader:
    def __init__(self) -> None:
        self.findings: list[Finding] = []  # the first of each fault
        self._wanted = {slug: fault for slug, fault in faults().items() if fault.log}

    def read(self, piece: Piece) -> None:
        for slug, fault in list(self._wanted.items()):
            if fault.log_after and squeeze(fault.log_after.encode()) in piece.squeezed:
                self._wanted[slug] = fault = replace(fault, log_after=None)
            if not fault.log_after and (finding := _find(piece, fault)):
                self.findings.append(finding)
                del self._wanted[slug]


def most_specific(findings: list[Finding]) -> list[Finding]:
    """Of the faults that match one message, which may be wrapped, keep the earliest in fixtures/faults.yaml."""
    kept: list[Finding] = []
    for finding in findings:
        wrapped_lines = 0 if finding.fault.kind == "echo" else 3
        if not any(other.fault.kind != "benign" and 0 <= other.line - finding.line <= wrapped_lines for other in kept):
            kept.append(finding)
    return kept


def faults_of_error(error: FirstError) -> list[Finding]:
    return [
        Finding(fault, error.line + len(error.lines) - 1, error.lines[-1].strip(), error.position, error.level)
        for fault in faults().values()
        if fault.first_error and re.search(fault.first_error, error.lines[-1])
    ]


def with_spelling_checked(finding: Finding, error: FirstError | None) -> Finding:
    """Tell a misspelt cache type from one that the build lacks, by the names that llama-server lists after it."""
    refused = error and _REFUSED_TYPE.search("\n".join([*error.lines, *error.after]))
    if finding.fault.slug != "cache-type-not-in-build" or not refused:
        return finding
    asked, offered = refused[1].lower(), re.findall(r"\w+", refused[2])
    close = [name for name in offered if name.startswith(asked)]
    if not _TYPE_OF_A_FORK.fullmatch(asked):
        close += difflib.get_close_matches(asked, offered, n=1, cutoff=0.7)
    if close:
        fault = replace(faults()["cache-type-misspelt"], workaround=f"write {close[0]}, which the log lists")
    elif turbo := [name for name in offered if name.startswith(("turbo", "tbq"))]:
        fault = replace(
            finding.fault, workaround=f"use the fork that has it, or one of this build's: {', '.join(turbo)}"
        )
    else:
        return finding
    return replace(finding, fault=fault)
