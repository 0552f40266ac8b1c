"""Find a server that is sick with no error line: a request gets no token, no draft is accepted, or logits are NaN.

Servers and engines that share a log are told apart by what stands before their lines, and by their numbers.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from tqconf.diagnosis.reading import Piece
from tqconf.diagnosis.settings import SettingsReader
from tqconf.diagnosis.signatures import Finding
from tqconf.spec.catalog import faults

STUCK_SECONDS = 180  # far longer than a step, or than it takes to compile a kernel
SILENT_SECONDS = 300  # llama-server logs each batch of a prompt, which on a CPU may take minutes
MANY_DRAFTS = 2_000  # of which a working drafter has more than a third accepted
MANY_LOOKUPS = 10_000  # a healthy server has been seen to reject 2,778 n-gram drafts in a row
DRAFTS_FOR_A_LUCKY_ONE = 500
EMPTIED, FULL = 10, 90  # a fall of the cache's usage, and a level of it, in percent
DAY = 24 * 3600

# All patterns are for text without white space. vLLM's Rust frontend has shorter words.
_NUMBER = rb"(\d{1,12}(?:\.\d{1,6})?)"
_REPORT = re.compile(
    rb"Avgprompt(?:throughput|tput):%btok(?:en)?s/s,Avggeneration(?:throughput|tput):%btok(?:en)?s/s,"
    rb"(?:Reqs)?Running:%b(?=([^%%\[]{0,250}%%)?)" % (_NUMBER, _NUMBER, _NUMBER)
)
_FIELD = re.compile(rb"(Waiting|Pending|Finished|KVcacheus)\w{0,3}:" + _NUMBER)
_ENGINE = re.compile(rb"Engine(\d+):$")
_WORKERS_WAIT = re.compile(rb"Noavailablesharedmemorybroadcastblockfoundin60seconds")
_ANSWER = re.compile(rb'completionsHTTP/1\.1"200')
_CORRUPTED = re.compile(rb",Corrupted:[1-9]")
_DRAFTS = re.compile(rb"Accepted:(\d{1,12})tokens,Drafted:(\d{1,12})tokens")
_LLAMA_DRAFTS = re.compile(rb"draftacceptance(?:rate)?=[\d.]{1,9}\((\d{1,12})accepted/(\d{1,12})generated")
_TASK = re.compile(
    rb"\|task(\d{1,12})\|(?:(?P<begins>processingtask)|(?P<ends>stopprocessing)|(?P<decodes>prompt(?:processing)?done)"
    rb"|promptprocessing(?:progress)?,n_(?:tokens|past)=(?P<prompt>\d{1,12})|n_decoded=(?P<answer>\d{1,12}))"
)
_CANCEL = re.compile(rb"canceltask,id_task=")
_IDLE = re.compile(rb"allslotsareidle")
_STARTING = re.compile(rb"non-defaultargs:")
_UP = [re.compile(text) for text in (rb"Applicationstartupcomplete", rb"serverisreadytoaccept", rb"listeningonhttp")]

_DATE_OR_TIME = re.compile(rb"[A-Z][a-z]{2} [ \d]\d |\d{4}-\d\d-\d\d|\d\d:\d\d:[\d.]+")
_UPTIME = re.compile(rb"(\d{1,9})\.(\d\d)\.\d{3}\.\d{3}[DIWE]")  # llama.cpp's, in minutes and seconds
_LOGGED_TIME = re.compile(rb"[A-Z]{4}\d\d-\d\d(\d\d):(\d\d):(\d\d)")  # vLLM's
_PREFIXED_TIME = re.compile(rb"(\d\d):(\d\d):(\d\d)")

_Time = tuple[re.Pattern[bytes], int]  # which of those three clocks, and its seconds


@dataclass(frozen=True)
class _Place:
    """A line of the log, with the server that wrote it and the time at which it did."""

    piece: Piece
    offset: int
    line: int
    server: bytes
    time: _Time | None

    @classmethod
    def of(cls, piece: Piece, offset: int) -> "_Place":
        line, prefix, start = piece.line_around(offset)
        found = (
            _UPTIME.match(piece.squeezed, start)
            or _LOGGED_TIME.search(piece.squeezed, start, start + 40)
            or _LOGGED_TIME.search(piece.squeezed, max(offset - 60, 0), offset)  # if the line is wrapped
            or _PREFIXED_TIME.search(prefix)
        )
        time = found and (found.re, reduce(lambda total, part: 60 * total + int(part), found.groups(), 0))
        return cls(piece, offset, line, _DATE_OR_TIME.sub(b"", prefix), time)

    def seconds_since(self, earlier: _Time | None, usual: int) -> int:
        """Return the time since an earlier line, across midnight too, or the usual time if no clock shows both."""
        if not (self.time and earlier and self.time[0] is earlier[0]):
            return usual
        return max((self.time[1] - earlier[1] + DAY // 2) % DAY - DAY // 2, 0)

    def finding(self, slug: str) -> Finding:
        text = next(self.piece.lines_from(self.offset)).text.strip()
        return Finding(faults()[slug], self.line, text, self.piece.position + self.offset, is_sickness=True)


@dataclass
class _Wait:
    """The time in which a live request has got no token."""

    first_line: int
    last_line: int
    time: _Time | None
    seconds: int = 0
    still: int = 0  # seconds since the prefill last advanced
    lines: int = 0
    peak: float = 0  # how far the prefill has come: the cache's usage, or llama-server's count of tokens
    restarts: int = 0
    is_quiet: bool = False  # this llama-server logs nothing while it decodes

    def go_on(self, place: _Place, *, advanced: bool, usual: int) -> None:
        elapsed = place.seconds_since(self.time, usual)
        self.seconds += elapsed
        self.still = 0 if advanced else self.still + elapsed
        self.time, self.last_line = place.time, place.line
        self.lines += 1

    @property
    def starts_over(self) -> bool:
        return self.restarts >= 2  # once is an ordinary preemption

    @property
    def is_stuck(self) -> bool:
        return self.lines >= 3 and (self.seconds if self.starts_over else self.still) >= STUCK_SECONDS

    def __str__(self) -> str:
        return f"Here no token came for {self.seconds // 60} minutes, from line {self.first_line} to {self.last_line}."


@dataclass
class _Drafts:
    """Drafts in a row of which next to none was accepted."""

    are_the_first: bool
    accepted: int = 0
    drafted: int = 0

    def __str__(self) -> str:
        return f"Here {self.accepted} of {self.drafted:,} were accepted."


class ProgressReader:
    def __init__(self, settings: SettingsReader) -> None:
        self._settings = settings
        self._found: dict[str, tuple[Finding, _Wait | _Drafts | str]] = {}  # the first of each fault
        # These three are by server, and then by engine or task.
        self._waits: dict[bytes, dict[bytes, _Wait]] = {}
        self._tasks: dict[bytes, dict[bytes, _Wait]] = {}
        self._drafts: dict[bytes, dict[bytes, _Drafts]] = {}
        self._workers: _Wait | None = None
        self._stalled: dict[bytes, set[bytes]] = {}  # the engines whose latest report shows no progress
        self._engine = b""  # of the latest report
        self._has_engines = self._is_starting = False
        self._end: _Place | None = None

    def read(self, piece: Piece) -> None:
        readers: dict[re.Pattern[bytes], Callable[[re.Match[bytes], _Place], None]] = {
            _REPORT: self._read_report,
            _WORKERS_WAIT: self._read_workers_wait,
            _ANSWER: self._read_answer,
            _CORRUPTED: lambda _, place: self._note("nan-in-logits", place, ""),
            _DRAFTS: self._read_drafts,
            _LLAMA_DRAFTS: self._read_drafts,
            _TASK: self._read_task,
            _CANCEL: lambda _, place: self._check_silence(place),
            _IDLE: self._read_idle,
            _STARTING: self._read_start,
            **dict.fromkeys(_UP, self._read_start),
        }
        events = [found for pattern in readers for found in pattern.finditer(piece.squeezed, piece.fresh.start)]
        for found in sorted(events, key=re.Match.start):
            if found.start() in piece.fresh:
                readers[found.re](found, _Place.of(piece, found.start()))
        if piece.fresh and any(self._tasks.values()):
            self._end = _Place.of(piece, piece.fresh.stop - 1)

    def _note(self, slug: str, place: _Place, extent: _Wait | _Drafts | str) -> None:
        if slug not in self._found:
            self._found[slug] = place.finding(slug), extent

    def _judge(self, wait: _Wait, place: _Place) -> None:
        if wait.is_stuck:
            self._note("request-makes-no-progress", place, wait)
            if wait.starts_over:
                self._note("prefill-restarts-forever", place, wait)

    def _read_start(self, found: re.Match[bytes], place: _Place) -> None:
        self._is_starting = found.re is _STARTING
        self._workers = None
        self._stalled.clear()
        for by_server in (self._waits, self._tasks, self._drafts):
            by_server.pop(place.server, None)

    def _read_report(self, found: re.Match[bytes], place: _Place) -> None:
        """Follow one of vLLM's engines. It counts a prompt only at its end, so the cache's usage shows the progress."""
        numbered = _ENGINE.search(found.string, max(found.start() - 16, 0), found.start())
        self._engine = engine = numbered[1] if numbered else b""
        self._has_engines |= bool(engine.strip(b"0"))
        prompt, tokens, running = map(float, found.groups()[:3])
        fields = {} if tokens else {name: float(value) for name, value in _FIELD.findall(found[4] or b"")}
        waits, stalled = self._waits.setdefault(place.server, {}), self._stalled.setdefault(place.server, set())
        stalled.discard(engine)
        if tokens or fields.get(b"Finished") or not (running or fields.get(b"Waiting") or fields.get(b"Pending")):
            waits.pop(engine, None)
            self._workers = None
            return
        usage = fields.get(b"KVcacheus", 0)
        wait = waits.setdefault(engine, _Wait(place.line, place.line, place.time, peak=usage))
        advanced = prompt > 0 or usage > wait.peak
        # A server of embeddings gives no tokens either, but it counts its prompts and seldom fills its cache.
        if usage < wait.peak - EMPTIED and (not prompt or wait.peak >= FULL):
            wait.restarts += 1
            wait.peak = usage
        wait.peak = max(wait.peak, usage)
        wait.go_on(place, advanced=advanced, usual=10)
        has_advanced_lately = advanced or wait.still < min(wait.seconds, STUCK_SECONDS // 3)
        if wait.starts_over or not has_advanced_lately:
            stalled.add(engine)
        self._judge(wait, place)

    def _read_workers_wait(self, _: re.Match[bytes], place: _Place) -> None:
        if not self._is_starting:  # when workers may compile for a long time
            self._workers = self._workers or _Wait(place.line, place.line, place.time, seconds=60, still=60)
            self._workers.go_on(place, advanced=False, usual=60)
            self._judge(self._workers, place)

    def _read_answer(self, _: re.Match[bytes], place: _Place) -> None:
        self._workers = None
        if not self._has_engines:  # or else it may be another engine's
            self._stalled.pop(place.server, None)

    def _read_drafts(self, found: re.Match[bytes], place: _Place) -> None:
        engines = self._drafts.setdefault(place.server, {})
        drafts = engines.setdefault(self._engine, _Drafts(are_the_first=True))
        accepted, drafted = drafts.accepted + int(found[1]), drafts.drafted + int(found[2])
        if accepted * DRAFTS_FOR_A_LUCKY_ONE > drafted:
            engines[self._engine] = _Drafts(are_the_first=False)
            return
        drafts.accepted, drafts.drafted = accepted, drafted
        if drafted < MANY_DRAFTS or "no-draft-accepted" in self._found:
            return
        has_drafter = self._settings.at(place.piece.position + place.offset).conditions().get("drafter")
        if has_drafter is False:
            is_sick = drafts.are_the_first and not accepted and drafted >= MANY_LOOKUPS
        else:
            is_sick = has_drafter or drafts.are_the_first or drafted >= MANY_LOOKUPS
        if is_sick:
            self._note("no-draft-accepted", place, drafts)

    def _read_task(self, found: re.Match[bytes], place: _Place) -> None:
        """Follow one of llama-server's requests."""
        tasks = self._tasks.setdefault(place.server, {})
        if found["ends"]:
            tasks.pop(found[1], None)
        elif found["begins"] or found["answer"]:
            tasks[found[1]] = _Wait(place.line, place.line, place.time)
        else:
            wait = tasks.setdefault(found[1], _Wait(place.line, place.line, place.time))
            done = int(found["prompt"] or 0)
            wait.go_on(place, advanced=done > wait.peak or bool(found["decodes"]), usual=1)
            wait.peak = max(wait.peak, done)
            wait.is_quiet = bool(found["decodes"])
            self._judge(wait, place)

    def _read_idle(self, _: re.Match[bytes], place: _Place) -> None:
        self._tasks.pop(place.server, None)

    def _check_silence(self, place: _Place) -> None:
        """Note a llama-server that has requests, and has logged nothing of any of them for minutes."""
        tasks = self._tasks.get(place.server, {}).values()
        if tasks and not any(wait.is_quiet for wait in tasks):
            latest = max(tasks, key=lambda wait: wait.last_line)
            if (seconds := place.seconds_since(latest.time, usual=0)) >= SILENT_SECONDS:
                self._note("request-makes-no-progress", place, _Wait(latest.last_line, place.line, None, seconds))

    @property
    def is_stalled(self) -> bool:
        """Whether the log ends with work that makes no progress. vLLM says that once, and then only at DEBUG."""
        return self._workers is not None or any(self._stalled.values())

    def findings(self, can_be: Callable[[Finding], bool]) -> list[Finding]:
        """Return what was found in the whole log. A stall gets the most exact name that its settings allow."""
        if self._end:
            self._check_silence(self._end)
        found = {slug: pair for slug, pair in self._found.items() if can_be(pair[0])}
        if "prefill-restarts-forever" in found:
            del found["request-makes-no-progress"]
        return [
            replace(finding, fault=replace(finding.fault, summary=f"{finding.fault.summary} {extent}".strip()))
            for finding, extent in found.values()
        ]
