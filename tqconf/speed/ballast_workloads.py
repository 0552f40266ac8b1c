"""The workloads of the canary with ballast. A long context is computed once, and reached again by a prefix hit."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.tasks import Task, copy_task
from tqconf.canaries.vocabulary import FILLERS, WORDS, tokens_in
from tqconf.e2e.copying import NEVER_TOGETHER, assert_copies
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive
from tqconf.servers.api import Reply
from tqconf.speed.timing import TimedRun, tasks_together

DEPTHS = {"shallow": 0, "32K": 32_768, "100K": 100_000}
RUNS = 10  # the fewest that bound a median
TOKENS_PER_STEP = 3  # with MTP: the last of every three drafts is wrong, so that all answers take as many steps
ANSWER_STEPS = 16  # with MTP. They have to outlast the time in which a server reads three more prompts of 100K tokens
ANSWER_TOKENS = 1 + ANSWER_STEPS * TOKENS_PER_STEP
ANSWERS = 16  # that a context holds
QUESTION_TOKENS = 160  # vLLM computes up to 128 as so many decode steps, which takes seconds in a long context
CONTINUATION_TOKENS = 2048
TRIES = 3  # a hybrid may keep its state only where it has seen two prompts part, and requests meet by chance
NO_HIT = "the prefix cache has no hit, so the long context would be computed again in every run"
_WORDS_TOKENS = ANSWERS * (2 + ANSWER_TOKENS)
_with_hits = partial(tasks_together, cached=True)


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


def _block_tokens(served: ServerUnderTest) -> int:
    return served.connect().info().block_tokens or 1


def _for_one_token(depth: int, new_tokens: int, seed: object) -> Task:
    (task,) = tasks_after(depth, new_tokens, [seed])
    return Task(task.prompt, task.answer[:1])


def _replies_and_hit(served: ServerUnderTest, *tasks: Task) -> tuple[Sequence[Reply], int]:
    """Check the tasks, all at once. Return their replies, and how many tokens of each came from the prefix cache."""
    client = served.http_client()
    before = client.counters()
    replies = assert_copies(served, *tasks, send=_with_hits)
    return replies, client.counted_since(before).cached // len(tasks)


def _in_whole_blocks(served: ServerUnderTest, depth: str) -> int:
    block = _block_tokens(served)
    return math.ceil(DEPTHS[depth] / block) * block


def _cache_context(served: ServerUnderTest, depth: int) -> None:
    """Put a context into the prefix cache, unless it is there."""
    for attempt in range(TRIES):
        _, hit = _replies_and_hit(served, _for_one_token(depth, QUESTION_TOKENS, attempt))
        if hit >= depth // 2:
            return
    raise Inconclusive(NO_HIT)


def rate_while_all_decode(replies: Sequence[Reply]) -> float | None:
    """Return the tokens of all replies each second, from the last one's first token until the first one's last.

    The steps before that hold the others' prompts, which in a long context take longer than all of the decoding.
    Return None if the replies share no step.
    """
    start = max(reply.arrivals[0] for reply in replies)
    end = min(reply.arrivals[-1] for reply in replies)
    rate = 0.0
    for reply in replies:
        within = [index for index, arrival in enumerate(reply.arrivals) if start <= arrival <= end]
        if len(within) < 2:
            return None
        first, last = within[0], within[-1]
        tokens = tokens_in("".join(reply.pieces[first + 1 : last + 1]))
        rate += len(tokens) / (reply.arrivals[last] - reply.arrivals[first])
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
        for attempt in range(TRIES):
            # A prompt that was sent before would be in the cache, and its request would run ahead of the others.
            tasks = tasks_after(depth, QUESTION_TOKENS, [(self.concurrency, seed, attempt) for seed in seeds])
            replies, hit = _replies_and_hit(served, *tasks)
            was_cached = hit >= depth // 2
            if was_cached and (rate := rate_while_all_decode(replies)):
                return TimedRun(rate, max(reply.first_seconds for reply in replies), len(tasks[0].prompt))
        raise Inconclusive(NEVER_TOGETHER if was_cached else NO_HIT)


@dataclass(frozen=True)
class WholePrompt:
    """The way to the first token of a prompt that is all new. Its rate counts the prompt's tokens."""

    concurrency: int = 1
    runs: int = RUNS

    def __str__(self) -> str:
        return "prompt of 32K"

    def run(self, served: ServerUnderTest, context: int, seeds: Sequence[object]) -> TimedRun:
        task = copy_task(DEPTHS["32K"], 1, seeds)
        (reply,) = assert_copies(served, task)
        return TimedRun(len(task.prompt) / reply.first_seconds, reply.first_seconds, len(task.prompt))


@dataclass(frozen=True)
class Continuation:
    """The way to the first token of more text after a prefix hit. Its rate counts the tokens that are computed.

    Under MTP, vLLM computes the hit's last block again, and TurboQuant's blocks are about four times its control's.
    So one such block counts as work. A server that loses more of the hit gets no credit for the rest.
    """

    concurrency: int = 1
    runs: int = RUNS

    def __str__(self) -> str:
        return "continuation at 100K"

    def run(self, served: ServerUnderTest, context: int, seeds: Sequence[object]) -> TimedRun:
        depth = _in_whole_blocks(served, "100K")
        _cache_context(served, depth)
        task = _for_one_token(depth, CONTINUATION_TOKENS, seeds)
        (reply,), hit = _replies_and_hit(served, task)
        computed = min(len(task.prompt) - hit, CONTINUATION_TOKENS + _block_tokens(served))
        return TimedRun(computed / reply.first_seconds, reply.first_seconds, len(task.prompt))
