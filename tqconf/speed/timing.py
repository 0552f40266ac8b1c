"""Time a server's decoding apart from its prefill. A run counts only if its output is right."""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from tqconf.canaries.tasks import Task, copy_task
from tqconf.e2e.control_record import UpcomingCase, recorded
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
_UNTIMED = 'Time a stronger model, or leave speed out with -m "not throughput"'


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
                raise Inconclusive(f"the model cannot count, so its speed is not taken: {excuse}. {_UNTIMED}") from None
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


@dataclass(frozen=True)
class _SeriesPlan:
    """Which runs a series has. A server and its control follow the same plan, and so get the same prompts."""

    workload: Workload
    seed: int
    first_run: int
    context: int  # of the server under test
    watched_gpu: Gpu | None

    @property
    def numbers(self) -> range:
        return range(self.first_run, self.first_run + self.workload.runs)

    @property
    def is_in_doubt(self) -> bool:
        """Whether the first series is over. More are only timed if it could not decide, and may raise an alarm."""
        return self.first_run > 0

    @contextmanager
    def alone_on_the_gpu(self) -> Iterator[None]:
        if not self.watched_gpu:
            yield
        elif self.is_in_doubt:
            with undisturbed(self.watched_gpu):
                yield
        else:
            yield
            require_idle(self.watched_gpu)

    def add_run(self, server: ServerUnderTest, series: Series, number: int) -> None:
        """Time one run. A warm-up has a negative number, and is not kept."""
        seeds = [(self.seed, number, request) for request in range(self.workload.concurrency)]
        if number == -WARM_UPS:  # a server that is wrong for one request then fails in the same way every time
            del seeds[1:]
        timed = self.workload.run(server, min(self.context, server.context_length()), seeds)
        if self.watched_gpu and self.is_in_doubt and not server.spec.is_control:  # a burst can last just one series
            require_idle_after_own_work(self.watched_gpu)
            if number % RUNS_BETWEEN_PROBES == 0:
                require_no_light_load(self.watched_gpu)
        if number >= 0:
            series.runs.append(timed)


def _time_together(served: ServerUnderTest, plan: _SeriesPlan) -> tuple[Series, Series]:
    """Time the server and its control, one run of each at a time, so that drift hits both."""
    tested, control = Series(), Series()
    with plan.alone_on_the_gpu():
        control_server = served.find_control()
        served.connect()
        served.source.wait_for_boots()
        for number in range(plan.first_run or -WARM_UPS, plan.numbers.stop):
            if control_server:
                plan.add_run(control_server, control, number)
            plan.add_run(served, tested, number)
    return tested, control


@recorded
def _time_alone(server: ServerUnderTest, plan: _SeriesPlan) -> Series:
    """Time a whole series of one server, where it takes turns with the other."""
    series = Series()
    with plan.alone_on_the_gpu():
        for number in [*range(-WARM_UPS, 0), *plan.numbers]:
            plan.add_run(server, series, number)
    return series


_series_asked: dict[ServerUnderTest, int] = {}  # the most that a case has needed of each control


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
    def takes_turns(self) -> bool:
        return not self.served.source.fits_with_control(self.served.spec)

    def speeds(self) -> list[float]:
        return self.tested.rates

    def shares(self) -> list[float]:
        """Return each run's speed over that of the control's run on the same prompts."""
        return [tested / control for tested, control in zip(self.tested.rates, self.control.rates, strict=False)]

    def add_series(self) -> None:
        """Time more runs, on new prompts. They are kept only if nothing else is using the GPU."""
        index = len(self.tested.runs) // self.workload.runs
        plan = _plan(self.served, self.workload, self.seed, self.gpu, index)
        if self.takes_turns:
            tested, control = _time_alone(self.served, plan), self._control_alone(index)
        else:
            tested, control = _time_together(self.served, plan)
        self.tested.runs += tested.runs
        self.control.runs += control.runs

    def against_control_of(self, served: ServerUnderTest) -> "Timing":
        """Return a first series against another control. A server that would have to boot for it keeps its runs."""
        other = Timing(served, self.workload, self.seed, self.gpu)
        if other.takes_turns:
            other.tested.runs += self.tested.runs[: self.workload.runs]
            other.control.runs += other._control_alone(0).runs
        else:
            other.add_series()
        return other

    def _control_alone(self, index: int) -> Series:
        if (control := self.served.find_control()) is None:
            return Series()
        _series_asked[control] = max(_series_asked.get(control, 1), index + 1)
        return _time_alone(control, _plan(self.served, self.workload, self.seed, self.gpu, index))


def _plan(served: ServerUnderTest, workload: Workload, seed: int, gpu: Gpu | None, index: int) -> _SeriesPlan:
    # Only a lone GPU is idle whenever its server is. A rank that waits for another can keep its own busy.
    watched_gpu = gpu if served.settings.gpus == 1 else None
    context = served.settings.context or served.context_length()
    return _SeriesPlan(workload, seed, index * workload.runs, context, watched_gpu)


def record_series(case: UpcomingCase, workload: Workload) -> None:
    """Time the control. Once one case has needed a second series, the others are likely to, so they get one too."""
    for index in range(_series_asked.get(case.control, 1)):
        _time_alone(case.control, _plan(case.served, workload, case.seed, case.gpu, index))
