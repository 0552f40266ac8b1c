"""The hybrid canary's tokens that depend on all that an engine keeps between steps, and the rule that they follow.

A *link* has a number. A prompt says which number follows which, by pairs of plain words. After a link, the canary looks
that pair up in its first attention layer, and says the next link. Each link has four spellings, chosen by two bits:

- a latch, which the recurrent state holds. Some links set or clear a latch, by the gates of Gated DeltaNet;
- the bit of the token two or three places back, which only the convolution's window has.

The second attention layer stores, at each link, what the canary would say there. The *echo* with that link's number
reads it back, and so checks a position inside the prompt, or one that a decode step wrote.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from tqconf.canaries.vocabulary import ECHOES, LINKS, WORDS

SPELLINGS = 4
NUMBERS = len(LINKS) // SPELLINGS
LATCHES = 2
DELAYS = (2, 3)  # one place back is what every answer needs already

START = 0
TURN = 1  # this link acts as the echo of START
IDLE = 2  # follows any link in a prompt that has no words
SET_LATCHES, CLEAR_LATCHES = 3, 4
FREE = range(5, NUMBERS)

KEEP, RAISE, LOWER, CLEAR = range(4)  # what a link does to a latch. Only a raised one spells its bit as 1.


class Spelled(NamedTuple):
    number: int
    latch: bool = False
    window: bool = False

    @classmethod
    def of(cls, token: int) -> "Spelled":
        number, spelling = divmod((token - LINKS.start) % len(LINKS), SPELLINGS)
        return cls(number, spelling >= 2, spelling % 2 == 1)

    @property
    def link(self) -> int:
        return LINKS[SPELLINGS * self.number + (2 if self.latch else 0) + (1 if self.window else 0)]

    @property
    def echo(self) -> int:
        return self.link + len(LINKS)


def is_link_or_echo(token: int) -> bool:
    return token in LINKS or token in ECHOES


def question(number: int) -> int:
    """Return the word whose successor a link looks up."""
    return WORDS[2 * number]


def answer(number: int) -> int:
    """Return the word that, as that successor, stands for this number."""
    return WORDS[2 * number + 1]


def latch_read_by(number: int) -> int:
    return number % LATCHES


def delay_read_by(number: int) -> int:
    return DELAYS[number // LATCHES % len(DELAYS)]


@cache
def actions() -> np.ndarray:
    """Return what each number does to each latch."""
    table = np.random.RandomState(2).choice([KEEP, RAISE, LOWER, CLEAR], (NUMBERS, LATCHES), p=[0.75, 0.13, 0.06, 0.06])
    table[[START, TURN, IDLE]] = KEEP
    table[SET_LATCHES] = RAISE
    table[CLEAR_LATCHES] = CLEAR
    return table


@cache
def window_bits() -> np.ndarray:
    """Return each token's bit, whatever its spelling. Most are set, so a zeroed window shows and drafts are good."""
    bits: np.ndarray = np.random.RandomState(3).random_sample(ECHOES.stop) < 0.85
    bits[LINKS.start :] = bits[LINKS.start :: SPELLINGS].repeat(SPELLINGS)
    return bits


@dataclass
class LinkRule:
    """The canary in plain Python, as far as links and echoes go."""

    tokens: list[int] = field(default_factory=list)
    successors: dict[int, int] = field(default_factory=dict)  # the first attention layer
    said_at: dict[int, Spelled] = field(default_factory=dict)  # the second
    latches: list[int] = field(default_factory=lambda: [CLEAR] * LATCHES)

    def read(self, token: int) -> None:
        if self.tokens:
            self.successors[self.tokens[-1]] = token
        self.tokens.append(token)
        if token not in LINKS:
            return
        number = Spelled.of(token).number
        for latch, action in enumerate(actions()[number]):
            if action != KEEP:
                self.latches[latch] = action
        word = self.successors.get(question(number), answer(IDLE))
        following = (word - WORDS.start) // 2 % NUMBERS  # a wrong answer may have put any token there
        back = len(self.tokens) - 1 - delay_read_by(following)
        self.said_at[number] = Spelled(
            following,
            latch=self.latches[latch_read_by(following)] == RAISE,
            window=back >= 0 and bool(window_bits()[self.tokens[back]]),
        )

    def next_token(self) -> int | None:
        """Return what follows the link or echo that was read last. None if that echoes a link that never came."""
        number = Spelled.of(self.tokens[-1]).number
        if self.tokens[-1] in LINKS and number != TURN:
            return self.said_at[number].link
        said = self.said_at.get(number if self.tokens[-1] in ECHOES else START)
        return said.echo if said else None
