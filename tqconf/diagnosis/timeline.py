"""Follow a server through its log: whether it came up, whether it stayed up, and which error came first."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice, takewhile

from tqconf.diagnosis.errors import TRACEBACK, Error, ErrorReader, Kind
from tqconf.diagnosis.reading import QUIET, Piece, squeeze

NEAR_LINES = 5  # errors this close together are one failure


class Phase(Enum):
    UNKNOWN = auto()
    STARTING = auto()
    UP = auto()
    STOPPED = auto()


def _phrases(*texts: str) -> list[bytes]:
    return [squeeze(text.encode()) for text in texts]


_ENTERS = {
    Phase.STARTING: _phrases("non-default args:", "system_info: n_threads", "[server] loading tokenizer"),
    Phase.UP: _phrases(
        *("Application startup complete", "server is ready to accept requests"),
        *("server is listening on", "server: listening on", "[server] listening"),
    ),
    Phase.STOPPED: _phrases(
        *("INFO: Shutting down", "shutdown triggered", "Shutting down FastAPI", "received shutdown signal"),
        "cleaning up before exit",
    ),
}
_SERVES = _phrases(
    *('HTTP/1.1" 200', "Avg generation throughput", "Prefix cache hit rate", "compilation during inference"),
    *("HTTP/1.1 status=200", "all slots are idle", "stop processing:"),
)
_ROUTER = b"routerserverislistening"  # which starts further servers, and prints their logs
# llama-server logs both ends of a request, and often dies without a word in between.
_BEGINS_REQUEST = _phrases(
    "| selected slot by", "| processing task", "| prompt processing", "| prompt done", "| created context checkpoint"
)
_ENDS_REQUEST = _phrases("stop processing:", "all slots are idle", "send_error:", "cleaning up before exit")
# It also comes up after its warm-up has left the GPU's backend unusable, and then fails every request.
_FAILED_COMPUTATION = re.compile(r"failed to decode, ret = -3|command buffer \d+ failed")


@dataclass(frozen=True)
class FirstError:
    line: int
    lines: list[str]  # the error itself is the last
    level: str | None
    kind: Kind
    position: int
    after: list[str]  # the next few lines, if they may belong to it

    @classmethod
    def of(cls, error: Error, piece: Piece) -> "FirstError":
        first, last = error.lines[0], error.lines[-1]
        later = islice((line for line in piece.lines_from(error.offset) if line.number > last.number), 12)
        after = takewhile(lambda line: line.level not in QUIET and TRACEBACK not in line.text, later)
        lines, following = [line.text for line in error.lines], [line.text for line in after]
        return cls(first.number, lines, first.level, error.kind, piece.position + error.offset, following)


def _changes(piece: Piece) -> Iterator[tuple[int, Phase]]:
    for phase, phrases in _ENTERS.items():
        for phrase in phrases:
            at = piece.fresh.start - 1
            while (at := piece.squeezed.find(phrase, at + 1, piece.fresh.stop + len(phrase) - 1)) >= 0:
                yield at, phase


class LogTimeline:
    """The errors of a start that ends with the server up are taken as recovered from."""

    def __init__(self) -> None:
        self.death: FirstError | None = None
        self._reader = ErrorReader()
        self._phase = Phase.UNKNOWN
        self._errors: dict[Kind, FirstError] = {}  # the first of each kind
        self._pending: dict[Kind, FirstError] = {}  # the same, of a start that may yet succeed
        self._burst: tuple[Error, Piece] | None = None  # the first of the latest errors that stand close together
        self._last_error_line = 0
        self._starts: list[int] = []
        self._lost_at: int | None = None  # the line of a start that follows no shutdown
        self._in_request = self._has_router = False

    def read(self, piece: Piece) -> None:
        self._has_router |= _ROUTER in piece.squeezed
        errors = self._reader.read(piece)
        events: list[tuple[int, Phase | Error]] = [*_changes(piece), *((e.offset, e) for e in errors)]
        previous = piece.fresh.start
        for at, event in sorted(events, key=lambda event: event[0]):
            self._notice_serving(piece, previous, at)
            previous = at
            if isinstance(event, Error):
                self._add(event, piece)
            else:
                self._enter(event, piece, at)
        self._notice_serving(piece, previous, piece.fresh.stop)
        begun = max(piece.squeezed.rfind(phrase) for phrase in _BEGINS_REQUEST)
        if begun >= 0 or self._in_request:
            self._in_request = begun >= max(piece.squeezed.rfind(phrase) for phrase in _ENDS_REQUEST)

    def _notice_serving(self, piece: Piece, start: int, stop: int) -> None:
        """Take an answer as a sign that the server is up. The log may be a tail, or lack the line that says so."""
        waiting = self._phase in (Phase.UNKNOWN, Phase.STARTING)
        if waiting and any(piece.squeezed.find(phrase, start, stop) >= 0 for phrase in _SERVES):
            self._confirm()
            self._phase = Phase.UP

    def _enter(self, phase: Phase, piece: Piece, at: int) -> None:
        if phase is Phase.UP:
            self._pending = {}
            self._burst = None
        elif phase is Phase.STARTING:
            self._starts.append(piece.position + at)
            if self._phase is Phase.STARTING:
                self._confirm()
            elif self._phase is Phase.UP and not self._has_router:
                self._lost_at = self._lost_at or next(piece.lines_from(at)).number
        elif self._phase is not Phase.UP:
            return
        self._phase = phase

    def _add(self, error: Error, piece: Piece) -> None:
        if self._phase is Phase.STOPPED and error.kind is Kind.AFTERMATH:
            return  # vLLM's processes take each other's shutdown for a death
        if self._burst is None or error.lines[0].number > self._last_error_line + NEAR_LINES:
            self._burst = None if error.kind in (Kind.NATIVE_FRAME, Kind.AFTERMATH) else (error, piece)
        self._last_error_line = error.lines[-1].number
        is_death = error.kind in (Kind.DEATH, Kind.NATIVE_FRAME)
        if error.kind not in self._errors and error.kind not in self._pending:
            if is_death:  # whose cause is what was said just before it
                if error.kind is Kind.DEATH or not self.death:
                    self.death = FirstError.of(error, piece)
                self._pending[error.kind] = FirstError.of(*(self._burst or (error, piece)))
            else:
                self._pending[error.kind] = FirstError.of(error, piece)
        is_lasting = is_death or error.kind is Kind.AFTERMATH or _FAILED_COMPUTATION.search(error.lines[-1].text)
        if self._phase is Phase.UP or is_lasting:
            self._confirm()

    def _confirm(self) -> None:
        self._errors = self._pending | self._errors
        self._pending = {}

    @property
    def failure(self) -> FirstError | None:
        errors = self._pending | self._errors
        return errors[min(errors)] if errors else None

    def failure_before(self, position: int) -> FirstError | None:
        """Return the failure of a start that came before the one at this position."""
        start = self.run_around(position).start
        return next((error for _, error in sorted(self._errors.items()) if error.position < start), None)

    @property
    def why_inconclusive(self) -> str | None:
        """Why the log does not show a server that came up and stayed up, even if it has no error."""
        if self._lost_at:
            return f"at line {self._lost_at} the server starts again, and it had not shut down"
        if self._in_request:
            return "the log ends in the middle of a request"
        if self._phase in (Phase.UNKNOWN, Phase.STARTING):
            return "the log ends before the server is up"
        return None

    def run_around(self, position: int | None) -> range:
        """Return the positions from the start of the server before this one to the next. None stands for the end."""
        index = len(self._starts) if position is None else bisect_right(self._starts, position)
        bounds = [0, *self._starts, 2**62]
        return range(bounds[index], bounds[index + 1])
