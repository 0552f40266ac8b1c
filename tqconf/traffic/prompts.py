"""The prompts of a conversation with a canary. Each turn's text holds a chain, which an answer recites."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tqconf.canaries import links
from tqconf.canaries.links import FREE, SET_LATCHES, Spelled
from tqconf.canaries.rule import continuation
from tqconf.canaries.vocabulary import FILLERS, MUTE, WORDS

MOST_TURNS = 3
RUN = 6  # words of a chain that stand together, so that an n-gram drafter has something to find
_PLAIN_WORDS = WORDS[2 * links.NUMBERS :]  # which no link looks up


@dataclass(frozen=True)
class Turn:
    seed: int
    end: int  # the length of the prompt after this turn, if its chain leaves room for that
    count: int  # of the tokens in its chain
    of_links: bool = False  # its chain then depends on the recurrent state too
    recalls: bool = False  # it asks for the first turn's chain, and not for its own
    asks: bool = True  # a system prompt does not


@dataclass(frozen=True)
class _Chain:
    pieces: list[list[int]]  # which may stand anywhere in a text
    cue: int
    count: int


def _chain(turn: Turn, index: int, generator: random.Random) -> _Chain:
    """Draw a turn's chain, from tokens that no other turn of the conversation has."""
    if turn.of_links:
        numbers = generator.sample(FREE[index::MOST_TURNS], turn.count + 1)
        pairs = [[links.question(number), links.answer(following)] for number, following in pairwise(numbers)]
        return _Chain(pairs, Spelled(numbers[0]).link, turn.count)
    words = generator.sample(_PLAIN_WORDS[index::MOST_TURNS], turn.count + 1)
    return _Chain([[*words[at : at + RUN + 1], MUTE] for at in range(0, turn.count, RUN)], words[0], turn.count)


def _scattered(pieces: list[list[int]], length: int, generator: random.Random) -> list[int]:
    """Return a text with the pieces at random places among fillers, so that a lost block is likely to hold one."""
    fillers = generator.choices(FILLERS, k=max(length - sum(map(len, pieces)), 0))
    places = [0, *sorted(generator.choices(range(len(fillers) + 1), k=len(pieces))), len(fillers)]
    parts = zip(pairwise(places), [*pieces, []], strict=True)
    return [token for (start, stop), piece in parts for token in (*fillers[start:stop], *piece)]


def prompt_of(turns: Sequence[Turn]) -> tuple[list[int], int]:
    """Return the last turn's prompt, and the length of its answer. The prompt has the earlier turns' right answers."""
    text: list[int] = []
    chains = []
    count = 0
    for index, turn in enumerate(turns):
        generator = random.Random(f"{index} {turn}")
        if not text:
            text += [generator.choice(FILLERS), *([Spelled(SET_LATCHES).link] if turn.of_links else [])]
        elif count:
            text += [*continuation(text, count), MUTE]
        chains.append(_chain(turn, index, generator))
        text += _scattered(chains[-1].pieces, turn.end - len(text) - turn.asks, generator)
        asked = chains[0 if turn.recalls else -1]
        count = asked.count if turn.asks else 0
        if turn.asks:  # links that were said before are asked for by their echoes, which read what decoding stored
            was_said = links.is_link_or_echo(asked.cue) and asked.cue in text
            text.append(Spelled.of(asked.cue).echo if was_said else asked.cue)
    return text, count
