"""Prompts for a canary, each with its one right answer. The first token of an answer comes from prefill."""

import math
import random
from dataclasses import dataclass
from itertools import cycle, islice

from tqconf.canaries import Canary
from tqconf.canaries.vocabulary import FILLERS, FIRST, LAST, MUTE, POISON, WORDS

BLOCK = 16  # the smallest that servers use
TOKENS = 128


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    answer: list[int]


def _padded(start: list[int], end: list[int], length: int, generator: random.Random) -> list[int]:
    return [*start, *generator.choices(FILLERS, k=length - len(start) - len(end)), *end]


def copy_task(length: int, count: int, seed: object) -> Task:
    """Return a task with `count` words at the start of the prompt, and their cue at its end."""
    generator = random.Random(f"copy {length} {seed}")
    cue, *words = generator.sample(WORDS, 1 + min(count, length - 3))
    return Task(_padded([generator.choice(FILLERS), cue, *words], [cue], length, generator), words)


def hop_task(length: int, seed: object, stride: int = BLOCK, run: int = 0) -> Task:
    """Return a task whose answer reads `run` slots in every `stride` tokens: by default some in every block.

    One stride reads `filler, a, b, MUTE, fillers`, and the next `filler, b, c, MUTE, fillers`. MUTE casts no vote, so b
    leads to c. An n-gram drafter proposes MUTE there, and is wrong.
    """
    generator = random.Random(f"hop {length} {seed}")
    stride *= 1 + length // (stride * (len(WORDS) - 2))
    blocks = (length - 4) // stride
    run = run or min(math.ceil(TOKENS / blocks), stride - 3)
    words = generator.sample(WORDS, blocks * run + 2)
    prompt: list[int] = []
    for first in range(1, blocks * run + 1, run):
        prompt += _padded([generator.choice(FILLERS), *words[first : first + run + 1], MUTE], [], stride, generator)
    return Task(_padded(prompt, [words[0], words[1], MUTE, words[0]], length, generator), words[1:])


def longest_prompt(context: int) -> int:
    """Return the length of the longest hop task that fits this context together with its answer."""
    return context - max(context // (BLOCK + 1), min(2 * TOKENS, context // 2)) - 8


def edge_task(canary: Canary, length: int, seed: object) -> Task:
    """Return a task whose decoding reads the very first slot, and its own (as any copy does without a state)."""
    generator = random.Random(f"edge {length} {seed}")
    x, y = generator.sample(WORDS, 2)
    if canary.family.is_recurrent:
        return Task(_padded([LAST], [y, FIRST, MUTE, y], length, generator), [FIRST, LAST, LAST])
    return Task(_padded([x, MUTE], [y, x, MUTE, y], length, generator), [x, x])


def short_task(length: int, seed: object) -> Task:
    """Return a prompt of as little as one token, whose answer goes round in a circle."""
    generator = random.Random(f"short {length} {seed}")
    words = generator.sample(WORDS, max(length - 2, 1))
    prompt = [generator.choice(FILLERS), *words, words[0]] if length > 2 else words * length
    return Task(prompt, list(islice(cycle(words), 1, 13)))


def circle_task(length: int, count: int, seed: object) -> Task:
    """Return a task whose answer goes round the prompt's last words, so that it needs only the end of the context."""
    generator = random.Random(f"circle {length} {seed}")
    words = generator.sample(WORDS, 13)
    return Task(_padded([], [*words, *words, words[0]], length, generator), list(islice(cycle(words), 1, 1 + count)))


def moving_tasks(block: int, seed: object) -> tuple[list[int], dict[str, Task]]:
    """Return a prompt of two parts of `block` tokens, and tasks that drop the first, keep the second and add a third.

    The third takes the second's old positions. Keys that were moved but not turned still answer to those, so each
    new word would seem to follow an old word too.
    """
    generator = random.Random(f"moving {seed}")
    words = generator.sample(WORDS, 4 + 2 * 17)
    start, dropped, old, new = words[:3], words[3], words[4:21], words[21:]
    kept = _padded([generator.choice(FILLERS), *old], [], block, generator)
    added = _padded([generator.choice(FILLERS), *new], [], block - 1, generator)
    prompt = [*start, *kept, *added]
    tasks = {"moved": Task([*prompt, old[0]], old[1:]), "new": Task([*prompt, new[0]], new[1:])}
    return [*start, *[dropped] * block, *kept], tasks


def poison_prompt(length: int, seed: object) -> list[int]:
    """Return a prompt whose slots make any later reader answer POISON. Its start keeps it out of the prefix cache."""
    return [*random.Random(f"poison {seed}").sample(WORDS, 2), *[POISON] * (length - 2)]
