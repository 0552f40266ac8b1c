"""Read a log of any size in pieces, without colours and without what containers and workers put before each line."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import BinaryIO

from tqconf.text.redaction import TERMINAL_CODE
from tqconf.text.user_files import encoding_of

PIECE_BYTES, OVERLAP_BYTES = 2**22, 2**16  # the overlap holds any traceback whole
BLOCK_BYTES, LONGEST_LINE = 2**11, 2**15
CUT_MARGIN = 2**8
MOST_TRIES = 200  # of one phrase from each end of a piece, which bounds the time for a log that repeats it without end
QUIET = ("DEBUG", "INFO", "WARNING")

_COLOUR = re.compile(TERMINAL_CODE.encode())
_TIME = rb"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:?\d\d) "
_UNIT = rb"\S{1,64} [\w.@-]{1,64}\[\d+\]: ?"
_WRAPPER = re.compile(
    rb"\n((?:[\w.-]+ +\| "  # docker compose
    rb"|\[pod/[^\]\n]+\] "  # kubectl logs --prefix
    rb"|" + _TIME + rb"(?:std(?:out|err) [FP] |" + _UNIT + rb")?"  # --timestamps, and a node's own container logs
    rb"|(?:\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d(?:\.\d+)? (?:\| )?"  # Docker Desktop, and consoles of CI systems
    rb"|\[\d{4}-\d\d-\d\dT[\d:.]+Z\] "  # Buildkite
    rb"|[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:[\d.]+ " + _UNIT + rb"|\[ ?\d{4,5}\] "  # journald; llama-server's router
    rb"|\((?=[\w =:-]{0,100}pid=\d)[^)\n]{0,200}\) ?"  # vLLM's and Ray's workers
    rb"|\(\w{1,64}\([\w()]{1,100} pid=\d[^)\n]{0,100}\) ?"  # Ray Data's
    rb"|\[rank\d+\]: ?)*)"
)
_JSON_LINE = re.compile(rb'(?m)^\{"log":"(.*?)(?:\\r)?(?:\\n)?","stream":.*')  # Docker's own log files
_JSON_ESCAPES = {rb"\u001b": b"\x1b", rb"\u003c": b"<", rb"\u003e": b">", rb"\"": b'"', rb"\t": b"\t"}
_LEVEL = "(DEBUG|INFO|WARNING|ERROR|CRITICAL)"
_LOGGER = re.compile(
    rf"{_LEVEL} [\d-]+ [\d:.,]+ (?:\[?[\w./]+:\d+\] ?)?"  # vLLM
    rf"|^{_LEVEL}: {{1,5}}"  # uvicorn
    rf"|^[\d-]+ [\d:,]+\s(?:- (?:[\w.]+ - )?)?{_LEVEL} (?:- )?"  # libraries with Python's usual format
    r"|\b\d+\.\d\d\.\d{3}\.\d{3} ([DIWE]) |^([DIWE]) (?=[\w~]+:|srv |slot |CUDA )"  # llama.cpp, with and without times
    r"|^\[?([IWEF])(?:\d{3,4} [\d:.]+ | (?=\w+\.cpp:\d+\]))"  # torch's C++, with and without times
)
_LEVELS = {"D": "DEBUG", "I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL"}


def squeeze(text: bytes) -> bytes:
    """Remove white space, so that a phrase is the same however its line was wrapped."""
    return text.translate(None, b" \t\r\n")


@dataclass(frozen=True)
class Line:
    number: int
    text: str  # without the logger's own prefix
    level: str | None

    @classmethod
    def parse(cls, number: int, text: str) -> "Line":
        if logger := _LOGGER.search(text, 0, 200):
            level = "".join(logger.groups(""))
            return cls(number, text[logger.end() :], _LEVELS.get(level, level))
        return cls(number, text, None)


def _from_both_ends(text: bytes, phrase: bytes, start: int, stop: int) -> Iterator[int]:
    at = start - 1
    end = stop + len(phrase) - 1
    for _ in range(MOST_TRIES):
        if (at := text.find(phrase, at + 1, end)) < 0:
            return
        yield at
    last: list[int] = []
    while len(last) < MOST_TRIES and (end := text.rfind(phrase, at + 1, end)) >= 0:
        last.append(end)
    yield from reversed(last)


@dataclass
class Piece:
    text: bytes  # starts with a newline
    first_line: int
    position: int  # of `squeezed` in the whole log, squeezed
    fresh: range  # offsets in `squeezed` that no other piece answers for, and that have the overlap on both sides
    prefixes: list[bytes]  # what containers and workers had put before each line

    @cached_property
    def squeezed(self) -> bytes:
        return squeeze(self.text)

    @cached_property
    def _blocks(self) -> tuple[list[int], list[int]]:
        """How many squeezed bytes, and how many newlines, come before each block."""
        blocks = [self.text[at : at + BLOCK_BYTES] for at in range(0, len(self.text), BLOCK_BYTES)]
        return [0, *accumulate(len(squeeze(b)) for b in blocks)], [0, *accumulate(b.count(b"\n") for b in blocks)]

    @cached_property
    def _line_starts(self) -> list[int]:
        return [*accumulate(map(len, self.text.translate(None, b" \t\r").split(b"\n")))]

    def line_around(self, offset: int) -> tuple[int, bytes, int]:
        """Return the number, the prefix and the start of the line that holds this offset of `squeezed`."""
        index = bisect_right(self._line_starts, offset) - 1
        return self.first_line + index, self.prefixes[index], self._line_starts[index]

    def offsets(self, phrase: str) -> Iterator[int]:
        """Yield the offsets in `squeezed` of a phrase, however it is spaced or wrapped."""
        return _from_both_ends(self.squeezed, squeeze(phrase.encode()), self.fresh.start, self.fresh.stop)

    def exact_offsets(self, phrase: str) -> Iterator[int]:
        """Yield the offsets in `squeezed` of a phrase whose white space matters."""
        for at in _from_both_ends(self.text, phrase.encode(), 0, len(self.text)):
            block = at // BLOCK_BYTES
            offset = self._blocks[0][block] + len(squeeze(self.text[block * BLOCK_BYTES : at]))
            if offset in self.fresh:
                yield offset

    def lines_from(self, offset: int) -> Iterator[Line]:
        """Yield the lines from the one that holds this offset of `squeezed`."""
        sizes, newlines = self._blocks
        text = self.text
        block = bisect_right(sizes, offset) - 1
        base = block * BLOCK_BYTES
        ends = range(base + 1, base + BLOCK_BYTES + 1)
        at = base + bisect_right(ends, offset - sizes[block], key=lambda end: len(squeeze(text[base:end])))
        number = self.first_line + newlines[block] + text.count(b"\n", base, at) - 1
        start = max(text.rfind(b"\n", 0, at) + 1, at - LONGEST_LINE // 2)
        while 0 < start < len(text):
            end = text.find(b"\n", start)
            shown_end = end if 0 <= end < start + LONGEST_LINE else start + LONGEST_LINE
            line = text[start:shown_end].decode(errors="replace").rstrip()
            if text[start - 1] != ord("\n"):  # what is next to a cut may be a key that can no longer be recognised
                line = line[CUT_MARGIN:].partition(" ")[2]
            if shown_end != end and shown_end < len(text):
                line = line[:-CUT_MARGIN]
            yield Line.parse(number, line.rpartition("\r")[2] if "%|" in line else line)  # after a progress bar
            number += 1
            start = end + 1


def _utf8(log: BinaryIO) -> Iterator[bytes]:
    data = log.read(PIECE_BYTES)
    decoder = codecs.getincrementaldecoder(encoding_of(data[:256]))(errors="replace")
    line_end = "\n" if b"\n" in data or b"\r" not in data else "\r"  # otherwise a lone \r redraws a progress bar
    while data:
        text = decoder.decode(data).replace(line_end, "\n").replace("\N{NO-BREAK SPACE}", " ")  # as from a web page
        yield text.encode().removeprefix(codecs.BOM_UTF8)
        data = log.read(PIECE_BYTES)


def _cleaned(log: BinaryIO) -> Iterator[tuple[bytes, list[bytes]]]:
    """Yield runs of whole lines, each after its newline, unless one is longer than a piece. Their prefixes go apart."""

    def clean(text: bytes) -> tuple[bytes, list[bytes]]:
        if b'\n{"log":"' in text:
            text = _JSON_LINE.sub(rb"\1", text)
            for escape, character in _JSON_ESCAPES.items():
                text = text.replace(escape, character)
        parts = _WRAPPER.split(_COLOUR.sub(b"", text))
        return b"\n".join(parts[::2]), parts[1::2]

    rest = b"\n"
    for data in _utf8(log):
        text = rest + data
        end = last if (last := text.rfind(b"\n")) > 0 or len(text) < PIECE_BYTES else len(text)
        yield clean(text[:end])
        rest = text[end:]
    yield clean(rest)


def pieces(log: BinaryIO) -> Iterator[Piece]:
    before = pending = b""
    lines = position = 0
    prefixes: list[bytes] = []  # of the lines so far, back to the one in which `before` starts

    def piece(body: bytes, after: bytes) -> Piece:
        start = len(squeeze(before))
        text = before + body + after
        opened = text if text.startswith(b"\n") else b"\n" + text
        first_line = lines - before.count(b"\n") + text.startswith(b"\n")
        fresh = range(start, start + len(squeeze(body)))
        del prefixes[: -opened.count(b"\n")]
        return Piece(opened, first_line, position - start, fresh, prefixes.copy())

    for text, its_prefixes in _cleaned(log):
        pending += text
        prefixes += its_prefixes
        if len(pending) > 2 * OVERLAP_BYTES:
            body, pending = pending[:-OVERLAP_BYTES], pending[-OVERLAP_BYTES:]
            yield (last := piece(body, pending))
            position += len(last.fresh)
            before = body[-OVERLAP_BYTES:]
            lines += body.count(b"\n")
    yield piece(pending, b"")
