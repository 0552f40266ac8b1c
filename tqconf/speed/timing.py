"""Time a server's decoding apart from its prefill. A run counts only if its output is right."""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from tqconf.canaries.tasks import Task, copy_task
from tqconf.e2e.copying import assert_copies
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.text import TooWeak, assert_continued, looping, says
from tqconf.e2e.text_prompts import Cloze, counting, counting_in_chat
from tqconf.machine.gpu_load import require_idle, require_idle_after_own_work, require_no_light_load, undisturbed
from tqconf.machine.gpus import Gpu
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.outcomes.measurements import assert_at_least
from tqconf.servers.api import Prompt, Reply, Server
from tqconf.spec.needs import Need
from tqconf.text.output import excerpt

WARM_UPS, RUNS = 2, 20
RUNS_BETWEEN_PROBES = 5
ANSWER_TOKENS, DEEP_PROMPT_TOKENS = 64, 8000


@dataclass(frozen=True)
class TimedRun:
    rate: float  # tokens each second, of all requests together
    first_seconds: float
    prompt_tokens: int


class Workload(Hashable, Protocol):
    """What is timed. Its name, as `str` gives it, is what its floors are kept under."""

    @property
    def concurrency(self) -> int: ...

    @property
    def runs(self) -> int:
        """The number of runs in a series."""

    def run(self, served: ServerUnderTest, context: int, seeds: Sequence[object]) -> TimedRun:
        """Send one request for each seed, all at once and within this context, and check their answers."""


@dataclass(frozen=True)
class Decoding:
    """Decoding after prompts that never repeat. It suits any model and any server."""

    depth: str  # shallow or deep
    concurrency: int
    runs: int = RUNS

    def __str__(self) -> str:
        return f"{self.depth} x{self.concurrency}"

    def sizes(self, context: int) -> tuple[int, int]:
        """Return the lengths of a prompt and its answer. All requests together fit one context, which may be shared."""
        count = min(ANSWER_TOKENS, context // 12)
        return min(DEEP_PROMPT_TOKENS, context // 2) if self.depth == "deep" else count + 32, count

    def run(self, served: ServerUnderTest, context: int, seeds: Sequence[object]) -> TimedRun:
        length, count = self.sizes(context)
        replies = checked_run(served, length, count, seeds)
        return TimedRun(decode_rate(replies), max(reply.first_seconds for reply in replies), length)


@dataclass
class Series:
    runs: list[TimedRun] = field(default_factory=list)

    @property
    def rates(self) -> list[float]:
        return [run.rate for run in self.runs]


def _together(server: Server, prompts: Sequence[Prompt], count: int, *, cached: bool = False) -> list[Reply]:
    pool = ThreadPoolExecutor(len(prompts))
    futures = [pool.submit(server.generate, prompt, count, cached=cached) for prompt in prompts]
    pool.shutdown(wait=False)
    return [future.result() for future in futures]


def tasks_together(server: Server, tasks: Sequence[Task], *, cached: bool = False) -> list[Reply]:
    return _together(server, [task.prompt for task in tasks], len(tasks[0].answer), cached=cached)


def checked_run(served: ServerUnderTest, length: int, count: int, seeds: Sequence[object]) -> Sequence[Reply]:
    """Send one request for each seed, all at once, check their answers, and return the replies."""
    if served.spec.canary:
        tasks = [copy_task(length, count, seed) for seed in seeds]
        return assert_copies(served, *tasks, send=tasks_together)
    in_chat = Need.CHAT_ONLY in served.spec.meets
    clozes = [counting_in_chat(length, count, seed) if in_chat else counting(length, seed) for seed in seeds]
    replies = _together(served.connect(), [cloze.prompt for cloze in clozes], count)
    for cloze, reply in zip(clozes, replies, strict=True):
        if not in_chat:
            try:
                assert_continued(served, Cloze(cloze.prompt, cloze.answer[: len(reply.text)]), reply.text)
            except TooWeak as excuse:
                raise Inconclusive(f"the model cannot count, so its speed is not taken: {excuse}") from None
            assert_at_least("characters in the answer", len(reply.text), count // 2, "wrong-text")
        elif looping(reply.text):
            raise Violation("loop", f"asked to repeat numbers, it says {excerpt(reply.text, 100)}")
        elif not says(reply.text, cloze.answer):
            raise Inconclusive(
                f"asked to repeat numbers, it says {excerpt(reply.text, 100)}, so its speed is not taken"
            )
    return replies


def decode_rate(replies: Sequence[Reply]) -> float:
    """Return the tokens that these replies decoded each second. The first token of each belongs to prefill."""
    span = max(r.first_seconds + r.decode_seconds for r in replies) - min(r.first_seconds for r in replies)
    if span < 1e-3:
        raise Inconclusive("the whole answer came at once, so decoding cannot be timed: does a proxy buffer it?")
    return sum(reply.count - 1 for reply in replies) / span


@dataclass
class Timing:
    """A server and its control under one workload."""

    served: ServerUnderTest
    workload: Workload
    seed: int
    gpu: Gpu | None  # the one that they run on, if that is known
    tested: Series = field(default_factory=Series)
    control: Series = field(default_factory=Series)

    @property
    def is_side_by_side(self) -> bool:
        return self.served.source.fits_with_control(self.served.spec)

    @property
    def _watched_gpu(self) -> Gpu | None:
        """The GPU, if it is idle whenever the server is. A rank that waits for another can keep its own busy."""
        return self.gpu if self.gpu and self.served.settings.gpus == 1 else None

    @property
    def _is_in_doubt(self) -> bool:
        """Whether the first series is over. More are only timed if it could not decide, and may raise an alarm."""
        return bool(self.tested.runs)

    def speeds(self) -> list[float]:
        return self.tested.rates

    def shares(self) -> list[float]:
        """Return each run's speed over that of the control's run on the same prompts."""
        return [tested / control for tested, control in zip(self.tested.rates, self.control.rates, strict=False)]

    def add_series(self) -> None:
        """Time more runs, on new prompts. They are kept only if nothing else is using the GPU."""
        done = len(self.tested.rates)
        with self._alone_on_the_gpu():
            tested, control = self._side_by_side(done) if self.is_side_by_side else self._in_turns(done)
        self.tested.runs += tested.runs
        self.control.runs += control.runs

    @contextmanager
    def _alone_on_the_gpu(self) -> Iterator[None]:
        if not self._watched_gpu:
            yield
        elif self._is_in_doubt:
            with undisturbed(self._watched_gpu):
                yield
        else:
            yield
            require_idle(self._watched_gpu)

    def _side_by_side(self, done: int) -> tuple[Series, Series]:
        """Time the server and its control, one run of each at a time, so that drift hits both."""
        tested, control = Series(), Series()
        control_server = self.served.boot_control()
        self.served.connect()
        self.served.source.wait_for_boots()
        for run in range(done or -WARM_UPS, done + self.workload.runs):
            if control_server:
                self._add_run(control_server, control, run)
            self._add_run(self.served, tested, run)
        return tested, control

    def _in_turns(self, done: int) -> tuple[Series, Series]:
        """Time a whole series of each. The one that is still up goes first."""
        tested, control = Series(), Series()
        for series in (control, tested) if done // self.workload.runs % 2 else (tested, control):
            if served := self.served if series is tested else self.served.boot_control():
                for run in [*range(-WARM_UPS, 0), *range(done, done + self.workload.runs)]:
                    self._add_run(served, series, run)
        return tested, control

    def _add_run(self, served: ServerUnderTest, series: Series, run: int) -> None:
        """Time one run. A warm-up has a negative number, and is not kept."""
        context = min(self.served.settings.context or self.served.context_length(), served.context_length())
        seeds = [(self.seed, run, request) for request in range(self.workload.concurrency)]
        if run == -WARM_UPS:  # a server that is wrong for one request then fails in the same way every time
            del seeds[1:]
        timed = self.workload.run(served, context, seeds)
        if self._watched_gpu and self._is_in_doubt and served is self.served:  # a burst can last just one series
            require_idle_after_own_work(self._watched_gpu)
            if run % RUNS_BETWEEN_PROBES == 0:
                require_no_light_load(self._watched_gpu)
        if run >= 0:
            series.runs.append(timed)
