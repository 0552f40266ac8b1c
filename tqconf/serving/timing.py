"""Time a server's decoding apart from its prefill. A run counts only if its output is right."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tqconf.canaries.tasks import copy_task
from tqconf.checks.copying import assert_copied
from tqconf.checks.limits import assert_at_least
from tqconf.checks.text import Cloze, TooWeak, assert_continued, looping, says
from tqconf.outcomes import HarnessError, Violation
from tqconf.serving import prose
from tqconf.serving.api import Prompt, Reply, Server
from tqconf.serving.served import Served

WARM_UPS, RUNS = 2, 20
TOKENS, DEEP = 64, 8000


@dataclass(frozen=True)
class Workload:
    depth: str  # shallow or deep
    concurrency: int

    def __str__(self) -> str:
        return f"{self.depth} x{self.concurrency}"

    def sizes(self, context: int) -> tuple[int, int]:
        """Tokens in a prompt and in its answer. All requests together fit one context, which some servers share."""
        count = min(TOKENS, context // 12)
        return min(DEEP, context // 2) if self.depth == "deep" else count + 32, count


@dataclass
class Series:
    rates: list[float] = field(default_factory=list)  # decoded tokens each second, of all requests together
    first_seconds: list[float] = field(default_factory=list)


def _together(server: Server, prompts: Sequence[Prompt], count: int) -> list[Reply]:
    pool = ThreadPoolExecutor(len(prompts))
    futures = [pool.submit(server.generate, prompt, count) for prompt in prompts]
    pool.shutdown(wait=False)
    return [future.result() for future in futures]


def _counted_in_chat(served: Served, length: int, count: int, seeds: Sequence[object]) -> list[Reply]:
    clozes = [prose.counting_in_chat(length, count, seed) for seed in seeds]
    replies = _together(served.server, [cloze.prompt for cloze in clozes], count)
    for cloze, reply in zip(clozes, replies, strict=True):
        if looping(reply.text):
            raise Violation("loop", f"asked to repeat numbers, it says {reply.text[:100]!r}")
        if not says(reply.text, cloze.answer):
            raise TooWeak(f"asked to repeat numbers, it says {reply.text[:100]!r}, so its speed is not taken")
    return replies


def checked_run(served: Served, length: int, count: int, seeds: Sequence[object]) -> list[Reply]:
    """One request for each seed, all at once."""
    if served.setup.canary:
        tasks = [copy_task(length, count, seed) for seed in seeds]
        prompts = [task.prompt for task in tasks]
        replies = _together(served.server, prompts, count)
        assert_copied(served, tasks, lambda server: _together(server, prompts, count), replies)
        return replies
    if served.setup.chat_only:
        return _counted_in_chat(served, length, count, seeds)
    clozes = [prose.counting(length, seed) for seed in seeds]
    replies = _together(served.server, [cloze.prompt for cloze in clozes], count)
    for cloze, reply in zip(clozes, replies, strict=True):
        assert_continued(served, Cloze(cloze.prompt, cloze.answer[: len(reply.text)]), reply.text)
        assert_at_least("characters in the answer", len(reply.text), count // 2, "wrong-text")
    return replies


def decode_rate(replies: Sequence[Reply]) -> float:
    """The first token of each reply belongs to prefill."""
    span = max(r.first_seconds + r.decode_seconds for r in replies) - min(r.first_seconds for r in replies)
    if span < 1e-3:
        raise HarnessError("the whole answer came at once, so decoding cannot be timed: does a proxy buffer it?")
    return sum(reply.count - 1 for reply in replies) / span


@dataclass
class Timing:
    """A server and its control under one workload."""

    served: Served
    workload: Workload
    seed: int
    tested: Series = field(default_factory=Series)
    control: Series = field(default_factory=Series)

    def add_series(self) -> None:
        """Servers that are up together take turns, so that drift hits both. No prompt repeats."""
        done, control = len(self.tested.rates), self.served.control
        pairs = [*([(control, self.control)] if control else []), (self.served, self.tested)]
        runs = range(done or -WARM_UPS, done + RUNS)
        if self.served.servers.together:
            turns = [(pair, run) for run in runs for pair in pairs]
        else:
            turns = [(pair, run) for pair in pairs for run in [*range(-WARM_UPS, 0), *range(done, done + RUNS)]]
        context = self.served.setup.context or self.served.context
        for (served, series), run in turns:
            seeds = [(self.seed, run, request) for request in range(self.workload.concurrency)]
            if run == -WARM_UPS:  # a server that is wrong for one request then fails in the same way every time
                del seeds[1:]
            replies = checked_run(served, *self.workload.sizes(min(context, served.context)), seeds)
            if run >= 0:
                series.rates.append(decode_rate(replies))
                series.first_seconds.append(max(reply.first_seconds for reply in replies))
