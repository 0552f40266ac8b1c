"""Find the lines by which any server fails: tracebacks, error levels, failed asserts, aborts, signals and kills."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice, takewhile

from tqconf.diagnosis.reading import QUIET, Line, Piece

TRACEBACK = "Traceback (most recent call last)"
LONGEST_TRACEBACK = 400


class Kind(IntEnum):
    """Of two errors, the one whose kind comes first says more about the cause."""

    ENGINE_TRACEBACK = 1  # through the scheduler, a worker or the model
    DEATH = 2  # a failed assert, an abort, a signal or a kill
    NATIVE_FRAME = 3  # of a dying process's backtrace, which ggml prints before the exception that ended it
    TRACEBACK = 4
    MESSAGE = 5  # at an error's level, or with the form of one
    AFTERMATH = 6  # it says only that something else has failed


@dataclass(frozen=True)
class Error:
    kind: Kind
    offset: int  # in its piece
    lines: list[Line]  # the error itself is the last


# The patterns below are tried only on lines that hold one of these phrases, which are far quicker to find.
# fmt: off
_PHRASES = (
    "illed", "Abort", ": abort", "egmentation", "Segfault", "llegal", "IOT", "dumped", "SIG", "signal", "oom-kill",
    "ASSERT", "Assertion", "terminat", "panic:", "ggml-", "ggml.c", "ggml_abort", "backtrace", "abort()", "OutOf",
    "free():", "malloc():", "corrupt", "munmap_chunk", "smashing", "access fault", "Xid", "0x0000", "Faulting",
    "ERROR", "CRITICAL", "FATAL", "rror", "failed", "xception", "couldn't", "unable to", "insufficient", "invalid",
    "xit code", "xit Code", "xit status", "exited", "exiting due", "died", "Dumping", '1.1" 50',
    "context is lost", "fallen off the bus", "panicked at", "size limit exceeded",
)
# fmt: on
_SIGNALS = (
    r"(?i:killed|aborted|abort|abort trap|segmentation fault|bus error|illegal (hardware )?instruction"
    r"|floating point exception|IOT instruction)"
)
_DEATH = re.compile(
    rf"(^|^zsh: |(^|: |\]\+?) *\d* +){_SIGNALS}(: \d+)?($|  | \(core| [\w./\"$-]*(llama|vllm|python|server))"  # shells
    r"|(?i:file size limit exceeded)|SIGXFSZ"
    r"|\(core dumped\)|Segmentation fault|Segfault encountered|Fatal Python error|Windows fatal exception"
    r"|\bSIG(KILL|SEGV|ABRT|ILL|BUS|FPE)\b|signal:? \(?(4|6|7|8|9|11|killed|aborted|segmentation)\b"
    r"|(?i:exit(ed with)? ?(code|status( code)?))\W{1,3}(13[24-79]|-(4|6|7|8|9|11)|-1073\d+|3221\d+|0xc0+\w+)\b"
    r"|OOMKilled(?!\W+false)|oom-kill|OOM killer|Out of memory: Killed|code=(killed|dumped), status=(?!15|2/)"
    r"|GGML_ASSERT|Assertion .{0,500}failed|terminate called|terminating (due to|with) uncaught|^panic: "
    r"|^thread '.{0,100} panicked at "  # Rust
    r"|abort\(\) has been called|Faulting application name"  # Windows
    r"|^(free|malloc|munmap_chunk)\(\): |double free or corruption|^corrupted (size|double)|stack smashing"  # glibc
    r"|Memory (access fault|critical error) by|HW Exception by GPU|NVRM: Xid"  # GPU drivers
    r"|cancelled because the context is lost|GPU has fallen off the bus"
    r"|\.(c|cc|cpp|cu|cuh|h|m):\d+: fatal error|ggml[\w/\\.-]{0,99}\.(c|cpp|cu|cuh|m):\d+: (?!No such)"  # GGML_ABORT
)
_NATIVE_FRAME = re.compile(r"\bggml_(abort|print_backtrace)\b|^#\d+ +0x[\da-f]+ in ")
_AFTERMATH = re.compile(
    r"EngineDeadError|Engine core initialization failed|Engine process failed to start|WorkerProc initialization failed"
    r"|died unexpectedly|EngineCore (failed to start|encountered)|exiting due to|Application startup failed"
    r"|(?i:exit(ed with)? ?(code|status( code)?))\W{1,3}(?!0|130|143|-15|-2)-?\d|code=exited, status=(?!0|130|143)"
    r'|HTTP/1\.1" 50[03]|Dumping (input data|scheduler)'
    r"|response failed classification=|LLM became permanently unhealthy"  # vLLM's Rust frontend
)
_REASON_FOLLOWS = re.compile(r":\d+: (\w+ error)$")  # as ggml's "ggml-cuda.cu:97: CUDA error"
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception|Interrupt|Exit)\b(:|$)")
_RAISED = re.compile(r"[A-Za-z_][\w.]*(: |$)")
_MESSAGE = re.compile(
    r"^[\w.]*(Error|Exception): |^([a-z_]\w*\.)+[A-Z]\w*(?<!Warning): "
    r"|^(\S+( serve)?: )?(error\b|ERROR:|FATAL:)|(CUDA|ROCm|HIP) error|\[(ERROR|FATAL)\]"
    r"|level=ERROR|^.{0,60}\b(ERROR|CRITICAL)\b.* [\w.]*Error: |error (while )?loading|symbol lookup error"
    r"|failed to decode the|Error response from daemon"
    # llama.cpp and Lucebox print no level unless they are asked to, but name the function or the part.
    r"|^((srv|slot) +)?([\w()~]+:|\[[\w-]+\]) (.{0,200}\b)?"
    r"(error\b|failed|couldn't|unable to|invalid(?!at)|insufficient memory)"
)
_RECOVERED = re.compile(
    r"(?i)\bwarn(ing)?\b|retrying|falling back|\bfallback\b|non-fatal|\bskip(ping)? |\busing (default|cached|flat) "
    r"|failed to fit params|got exception|^common_fit_params"
    # llama-server then computes the prompt anew, or in smaller batches. If that fails too, it reports an error.
    r"|failed to (load prompt from cache|restore state with size|truncate tokens with|find a memory slot)"
)
# A server that refuses a bad request, or loses its client, has not failed.
_CLIENTS = re.compile(
    r"exceeds the available context size|input (\(\d+ tokens\) )?is too large to process|maximum context length is"
    r"|longer than the maximum model length|VLLMValidationError|ClientDisconnect|Error in preprocessing prompt inputs"
    r"|The model `.{0,200}` does not exist|error parsing grammar|[Ff]ailed to parse grammar"
    r"|Prompt contains invalid tokens|failed to launch slot with task"
)
_BETWEEN_TRACEBACKS = ("During handling of the above", "The above exception was")
_ON_SHUTDOWN = ("KeyboardInterrupt", "asyncio.exceptions.CancelledError", "SystemExit: 0")
_ENGINE_FRAME = re.compile(r'File ".*[/\\](engine.core\.py|(worker|executor|model_executor|attention)[/\\])')


def _traceback(first: Line, following: Iterator[Line]) -> list[Line]:
    """Return a traceback's lines, up to its exception. That is the first line after a frame which is not indented."""
    margin = first.text[: len(first.text) - len(first.text.lstrip())] if TRACEBACK in first.text else ""
    lines = [replace(first, text=first.text.removeprefix(margin))]
    for indented in islice(following, LONGEST_TRACEBACK):
        if indented.level not in QUIET:
            line = replace(indented, text=indented.text.removeprefix(margin))
            lines.append(line)
            after_frame = lines[-2].text.startswith("  ") and line.level == first.level
            if _EXCEPTION.match(line.text) or (
                after_frame and _RAISED.match(line.text) and "." in line.text.split()[0]
            ):
                return lines
    return [lines[0], *takewhile(lambda line: line.text.startswith("  "), lines[1:41])]


def _kind_of_traceback(lines: list[Line]) -> Kind | None:
    # vLLM prints a harmless one from `_has_module`, for optional packages.
    optional_import = any("in _has_module" in line.text for line in lines[:3])
    raised = lines[-1].text
    if optional_import or raised.startswith(_ON_SHUTDOWN):
        return None
    if _AFTERMATH.search(raised):
        return Kind.AFTERMATH
    if raised.startswith(" ") or TRACEBACK in raised:  # it is cut off
        return Kind.MESSAGE
    if any(_ENGINE_FRAME.search(line.text) for line in lines):
        return Kind.ENGINE_TRACEBACK
    return None if _CLIENTS.search(raised) else Kind.TRACEBACK


def _kind_of_line(line: Line) -> Kind | None:
    text = line.text[:1000]
    if line.level in QUIET:
        return Kind.AFTERMATH if line.level == "INFO" and re.search(r'HTTP/1\.1" 50[03]', text) else None
    if _NATIVE_FRAME.search(text):
        return Kind.NATIVE_FRAME
    if _DEATH.search(text):
        return Kind.DEATH
    if _AFTERMATH.search(text):
        return Kind.AFTERMATH
    if not text.strip() or _CLIENTS.search(text) or text.startswith(_ON_SHUTDOWN + _BETWEEN_TRACEBACKS):
        return None
    return Kind.MESSAGE if line.level or (_MESSAGE.search(text) and not _RECOVERED.search(text)) else None


def _with_its_reason(line: Line, following: Iterator[Line]) -> list[Line]:
    """Return a line, and the next if that gives its reason. ggml's abort overtakes what the logger had to say."""
    if found := _REASON_FOLLOWS.search(line.text):
        return [line, *(reason for reason in islice(following, 1) if reason.text.startswith(f"{found[1]}: "))]
    if line.text.startswith("terminate called after"):
        return [line, *(reason for reason in islice(following, 1) if reason.text.lstrip().startswith("what():"))]
    if " panicked at " in line.text and line.text.endswith(":"):
        return [line, *islice(following, 1)]
    return [line]


class ErrorReader:
    def __init__(self) -> None:
        self._done = 0  # the last line that was looked at; a traceback may reach into the next piece

    def read(self, piece: Piece) -> Iterator[Error]:
        """Yield the errors of a piece in their order. What stands within a traceback is part of it."""
        tracebacks = set(piece.offsets(TRACEBACK))
        offsets = {at for phrase in _PHRASES for at in piece.offsets(phrase)}
        offsets |= {at for phrase in (" E ", "\nE ", "[E", "[F") for at in piece.exact_offsets(phrase)}
        for at in sorted(tracebacks | offsets):
            line = next(following := piece.lines_from(at))
            if line.number <= self._done:
                continue
            lacks_its_head = line.level == "ERROR" and line.text.startswith(('  File "', "    "))
            if line.level not in QUIET and (at in tracebacks or TRACEBACK in line.text or lacks_its_head):
                lines = _traceback(line, following)
                kind = _kind_of_traceback(lines)
            else:
                lines = _with_its_reason(line, following)
                kind = _kind_of_line(line)
            self._done = lines[-1].number
            if kind:
                yield Error(kind, at, lines)
