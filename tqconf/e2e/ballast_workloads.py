"""The workloads of the canary with ballast. A long context is computed once, and reached again by a prefix hit."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.tasks import Task, copy_task
from tqconf.canaries.vocabulary import FILLERS, WORDS
from tqconf.core.errors import Inconclusive
from tqconf.e2e.copying import NEVER_TOGETHER, assert_copies
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.timing import TimedRun, tasks_together
from tqconf.servers.api import Reply

DEPTHS = {"shallow": 0, "32K": 32_768, "100K": 100_000}
RUNS = 10  # the fewest that bound a median
TOKENS_PER_STEP = 3  # with MTP: the last of every three drafts is wrong, so that all answers take as many steps
ANSWER_TOKENS = 1 + 8 * TOKENS_PER_STEP
ANSWERS = 16  # that a context holds
QUESTION_TOKENS = 160  # vLLM computes up to 128 as so many decode steps, which takes seconds in a long context
CONTINUATION_TOKENS = 2048
_WORDS_TOKENS = ANSWERS * (2 + ANSWER_TOKENS)


def _chains() -> list[list[int]]:
    """Return lists of a cue and its answer. The drafter is wrong after the words at the same places in each."""
    generator = random.Random("ballast")
    misleading = [word for word in WORDS if word % WRONG_DRAFT_EVERY == 0]
    plain = [word for word in WORDS if word % WRONG_DRAFT_EVERY]
    generator.shuffle(misleading)
    generator.shuffle(plain)
    return [
        [(plain if place % TOKENS_PER_STEP else misleading).pop() for place in range(1 + ANSWER_TOKENS)]
        for _ in range(ANSWERS)
    ]


def tasks_after(depth: int, new_tokens: int, seeds: Sequence[object]) -> list[Task]:
    """Return tasks that share a context of this depth, over which their answers are spread, and then differ."""
    chains = _chains()
    context = random.Random(depth).choices(FILLERS, k=max(depth, _WORDS_TOKENS))
    for index, chain in enumerate(chains):
        start = 1 + index * (len(context) // ANSWERS)
        context[start : start + len(chain)] = chain
    tasks = []
    for seed in seeds:
        generator = random.Random(f"ballast {seed}")
        cue, *answer = generator.choice(chains)
        tasks.append(Task([*context, *generator.choices(FILLERS, k=new_tokens - 1), cue], answer))
    return tasks


def _in_whole_blocks(served: ServerUnderTest, depth: str) -> int:
    """Return the next depth at which a prefix hit can end."""
    block = served.connect().info().block_tokens or 1
    return math.ceil(DEPTHS[depth] / block) * block


def _for_one_token(depth: int, new_tokens: int, seed: object) -> Task:
    (task,) = tasks_after(depth, new_tokens, [seed])
    return Task(task.prompt, task.answer[:1])


def _after_a_hit(served: ServerUnderTest, depth: int, tasks: Sequence[Task]) -> Sequence[Reply]:
    """Check the tasks. If the prefix cache lacks their context, a question of its own puts it there first."""
    client = served.http_client()
    with_hits = partial(tasks_together, cached=True)
    for attempt in range(3):  # a hybrid may keep its state only where it has seen two prompts part
        before = client.counters()
        assert_copies(served, _for_one_token(depth, QUESTION_TOKENS, attempt), send=with_hits)
        if client.counted_since(before).cached >= depth // 2:
            return assert_copies(served, *tasks, send=with_hits)
    raise Inconclusive("the prefix cache has no hit, so the long context would be computed again in every run")


def rate_while_all_decode(replies: Sequence[Reply]) -> float:
    """Return the tokens of all replies each second, from the last one's first token until the first one's last.

    The steps before that hold the others' prompts, which in a long context take longer than all of the decoding.
    """
    start = max(reply.arrivals[0] for reply in replies)
    end = min(reply.arrivals[-1] for reply in replies)
    rate = 0.0
    for reply in replies:
        within = [arrival for arrival in reply.arrivals if start <= arrival <= end]
        if len(within) < 2:
            raise Inconclusive(NEVER_TOGETHER)
        tokens_per_arrival = (reply.count - 1) / (len(reply.arrivals) - 1)
        rate += tokens_per_arrival * (len(within) - 1) / (within[-1] - within[0])
    return rate


@dataclass(frozen=True)
class DecodingAtDepth:
    depth: str
    concurrency: int
    runs: int = RUNS

    def __str__(self) -> str:
        return f"{self.depth} x{self.concurrency}"

    def run(self, served: ServerUnderTest, context: int, seeds: Sequence[object]) -> TimedRun:
        depth = _in_whole_blocks(served, self.depth)
        tasks = tasks_after(depth, QUESTION_TOKENS, seeds)
        replies = _after_a_hit(served, depth, tasks) if depth else assert_copies(served, *tasks, send=tasks_together)
        first_seconds = max(reply.first_seconds for reply in replies)
        return TimedRun(rate_while_all_decode(replies), first_seconds, len(tasks[0].prompt))


@dataclass(frozen=True)
class Prefill:
    """The way to the first token: of a whole prompt, or of more text after a hit. Its rate counts the new tokens."""

    kind: str  # prompt or continuation
    concurrency: int = 1
    runs: int = RUNS

    def __str__(self) -> str:
        return "prompt of 32K" if self.kind == "prompt" else "continuation at 100K"

    def run(self, served: ServerUnderTest, context: int, seeds: Sequence[object]) -> TimedRun:
        if self.kind == "prompt":
            new_tokens = DEPTHS["32K"]
            task = copy_task(new_tokens, 1, seeds)
            (reply,) = assert_copies(served, task)
        else:
            new_tokens = CONTINUATION_TOKENS
            depth = _in_whole_blocks(served, "100K")
            task = _for_one_token(depth, new_tokens, seeds)
            (reply,) = _after_a_hit(served, depth, [task])
        return TimedRun(new_tokens / reply.first_seconds, reply.first_seconds, len(task.prompt))
