"""Prompts of links for the hybrid canary. links.py has the rule that gives their answers."""

import random
from itertools import pairwise

from tqconf.canaries import links
from tqconf.canaries.links import CLEAR_LATCHES, FREE, IDLE, KEEP, SET_LATCHES, START, TURN, Spelled
from tqconf.canaries.rule import continuation
from tqconf.canaries.tasks import BLOCK, Task
from tqconf.canaries.vocabulary import FILLERS, LINKS


def _task(prompt: list[int], count: int) -> Task:
    return Task(prompt, continuation(prompt, count))


def chain_task(count: int, seed: object, *, and_back: bool = False) -> Task:
    """Return a task whose answer is `count` links, and with `and_back` then their echoes."""
    generator = random.Random(f"chain {count} {seed}")
    numbers = [START, *generator.sample(FREE, count - 1), TURN]
    prompt = [generator.choice(FILLERS)]
    for number, following in pairwise(numbers):
        prompt += [links.question(number), links.answer(following)]
    return _task([*prompt, Spelled(START).link], 2 * count if and_back else count)


def held_latch_task(length: int, count: int, seed: object) -> Task:
    """Return a chain whose prompt raises the latches at its start, so that its answer needs the state from there."""
    generator = random.Random(f"held {length} {seed}")
    chain = chain_task(count, seed).prompt
    first, *fillers = generator.choices(FILLERS, k=max(length - len(chain) - 1, 1))
    return _task([first, Spelled(SET_LATCHES).link, *fillers, *chain], count)


def scattered_links(length: int, seed: object, *, far: bool, holding: bool = False) -> list[int]:
    """Return a text with a link just after many of the edges at which a chunk or a cached prefix can end.

    A pair of words lies across each such edge. With `far`, each link looks back half the text for its pair, and
    otherwise it takes the nearest. With `holding`, the latches are raised at the start, and no later link touches them.
    """
    generator = random.Random(f"scattered {length} {seed}")
    usable = [number for number in FREE if not holding or (links.actions()[number] == KEEP).all()]
    stride = BLOCK
    while length // stride > len(usable):
        stride *= 2
    edges = range(stride, length - BLOCK // 2, stride)
    lag = len(edges) // 2 if far else 0
    numbers = generator.sample(usable, len(edges) - lag + 1)
    text = generator.choices(FILLERS, k=length)
    text[1] = Spelled(SET_LATCHES).link
    for index, (number, following) in enumerate(pairwise(numbers)):
        text[edges[index] - 1 : edges[index] + 1] = links.question(number), links.answer(following)
        text[edges[index + lag] + 1] = Spelled(number).link
    return text


def recall_task(text: list[int], start: int = 0) -> Task:
    """Return a task that echoes what the canary would have said at each link of the text, from this position on.

    The latches are cleared at its end, so that a state from there cannot pass for an earlier one.
    """
    numbers = [number for token in text[start:] if token in LINKS and (number := Spelled.of(token).number) in FREE]
    return _task([*text, Spelled(CLEAR_LATCHES).link, Spelled(numbers[0]).echo], len(numbers))


def idle_task(length: int, *, raising: bool = False) -> Task:
    """Return a prompt of links alone, whose answer only spells out the state that it leaves."""
    return _task([Spelled(SET_LATCHES if raising else IDLE).link] * length, 1 if raising else 4)
