"""Find the root cause in a server's log, by the signatures of `fixtures/faults.yaml`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import BinaryIO

from tqconf.core.redaction import redact
from tqconf.diagnosis.reading import Line, Piece, pieces, squeeze
from tqconf.spec.catalog import Fault, faults

TRACEBACK = b"Traceback(mostrecentcalllast)"
MOST_TRIES = 200  # of one phrase from each end of a piece, which bounds the time for a log that repeats it without end
_QUIET = ("DEBUG", "INFO", "WARNING")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception|Interrupt|Exit)\b(:|$)")
_FATAL = (b"egmentationfault", b"GGML_ASSERT(", b"terminatecalled", b"errorloading", b"Error:", b"error:")
_FATAL_LINE = re.compile(
    r"^[\w.]*Error: |^(?=.*\bERROR\b).* [\w.]*Error: |^(\S+( serve)?: )?error: |CUDA error: "
    r"|egmentation fault|GGML_ASSERT|terminate called|error loading"
)
_READY = (b"Applicationstartupcomplete", b"serverislistening")
_ON_SHUTDOWN = ("KeyboardInterrupt", "asyncio.exceptions.CancelledError")


@dataclass(frozen=True)
class Finding:
    fault: Fault
    line: int
    text: str


@dataclass(frozen=True)
class FirstError:
    """The first traceback that is not part of a warning, or else the first line that reports a fatal error."""

    line: int
    lines: list[str]  # the error itself is the last
    level: str | None


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)  # in the log's order
    failure: FirstError | None = None

    def of_kind(self, kind: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault.kind == kind]

    @property
    def cause(self) -> Finding | None:
        """The first known fault. What follows is, as a rule, other processes dying of it."""
        return next(iter(self.of_kind("fault")), None)


def _offsets(piece: Piece, phrase: bytes, start: int = 0) -> Iterator[int]:
    at = max(start, piece.fresh.start) - 1
    end = piece.fresh.stop + len(phrase) - 1
    for _ in range(MOST_TRIES):
        if (at := piece.squeezed.find(phrase, at + 1, end)) < 0:
            return
        yield at
    last: list[int] = []
    while len(last) < MOST_TRIES and (end := piece.squeezed.rfind(phrase, at + 1, end)) >= 0:
        last.append(end)
    yield from reversed(last)


def _surroundings(piece: Piece, at: int) -> bytes:
    """Return the text from the start of the traceback, if this may lie in one, to a little past it."""
    start = piece.squeezed.rfind(TRACEBACK, max(at - 2**15, 0), at)
    return piece.squeezed[start if start >= 0 else max(at - 2**10, 0) : at + 2**9]


def _evidence(piece: Piece, at: int, phrase: bytes) -> Line:
    """Return the line at this offset, joined with those that the phrase was wrapped onto."""
    first, *others = islice(piece.lines_from(at), 4)
    text = first.text
    while others and phrase not in squeeze(text.encode()):
        text += " " + others.pop(0).text.strip()
    return Line(first.number, redact(text.strip())[:600], first.level)


def _find(piece: Piece, fault: Fault) -> Finding | None:
    for signature in fault.log:
        phrase, *others = (squeeze(part.encode()) for part in signature)
        for at in _offsets(piece, phrase):
            around = _surroundings(piece, at) if others or fault.log_frame else b""
            frames = [fault.log_frame.encode()] if fault.log_frame and TRACEBACK in around else []
            quiet = fault.kind != "benign" and next(piece.lines_from(at)).level in ("DEBUG", "INFO")
            if all(other in around for other in [*others, *frames]) and not quiet:
                line = _evidence(piece, at, phrase)
                return Finding(fault, line.number, line.text)
    return None


def _is_vaguer(finding: Finding, earlier: Finding) -> bool:
    """Tell whether a fault that comes earlier in fixtures/faults.yaml matched the same, perhaps wrapped, message."""
    wrapped_lines = 0 if finding.fault.kind == "echo" else 3
    return earlier.fault.kind != "benign" and 0 <= earlier.line - finding.line <= wrapped_lines


def _traceback(piece: Piece, ready: int) -> FirstError | None:
    """Return the first traceback that matters. vLLM prints a harmless one from `_has_module`, for optional packages."""
    for at in _offsets(piece, TRACEBACK):
        first = next(following := piece.lines_from(at))
        harmless = (first.level is None and at < ready) or b"in_has_module" in piece.squeezed[at : at + 2**9]
        if first.level not in _QUIET and not harmless:
            rest = [line for line in islice(following, 400) if line.level not in _QUIET]
            end = next((i for i, line in enumerate(rest) if _EXCEPTION.match(line.text)), min(len(rest), 40) - 1)
            lines = [line.text for line in [first, *rest[: end + 1]]]
            if not lines[-1].startswith(_ON_SHUTDOWN):
                redacted = redact("\n".join(lines)).split("\n")
                return FirstError(first.number, [line[:600] for line in redacted], first.level)
    return None


def _fatal_line(piece: Piece, ready: int) -> FirstError | None:
    for at in sorted(at for phrase in _FATAL for at in _offsets(piece, phrase, ready)):
        line = next(piece.lines_from(at))
        if line.level not in _QUIET and _FATAL_LINE.search(line.text) and TRACEBACK not in _surroundings(piece, at):
            return FirstError(line.number, [redact(line.text)[:600]], line.level)
    return None


def diagnose(log: BinaryIO) -> Diagnosis:
    """Find a log's known faults and first error. What a library printed before "ready" is taken as recovered from."""
    found: list[Finding] = []
    wanted = {slug: fault for slug, fault in faults().items() if fault.log}
    traceback = fatal = None
    for piece in pieces(log):
        for slug, fault in list(wanted.items()):
            if fault.log_after and squeeze(fault.log_after.encode()) in piece.squeezed:
                wanted[slug] = fault = replace(fault, log_after=None)
            if not fault.log_after and (finding := _find(piece, fault)):
                if not any(_is_vaguer(finding, other) for other in found):
                    found.append(finding)
                del wanted[slug]
        ready = max(piece.squeezed.rfind(phrase, piece.fresh.start) for phrase in _READY)
        if ready >= 0:
            traceback = traceback if traceback and traceback.level else None
            fatal = None
        traceback = traceback or _traceback(piece, ready)
        fatal = fatal or (None if traceback else _fatal_line(piece, ready))
    return Diagnosis(sorted(found, key=lambda finding: finding.line), traceback or fatal)
