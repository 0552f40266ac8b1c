"""Six tokens with a known distribution, which shows whether sampling is right.

After one of them, the next is some number of faces further on. That throw has the same odds every time, whatever the
context holds. Which token is likeliest does change at each step, so logits that are used at another position show too.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tqconf.canaries.vocabulary import DICE, reserve

CHANNELS = len(DICE) + 2
TEMPERATURE = 0.6
ODDS = (0.02, 0.40, 0.26, 0.18, 0.12, 0.02)  # of each throw, at that temperature
# This cuts off both rare throws, whether an engine applies it after the temperature, as vLLM does, or before it.
TOP_P = 0.87
SAMPLED_ODDS = tuple(odds / 0.96 if odds > 0.02 else 0.0 for odds in ODDS)


def logits_after(die: int) -> np.ndarray:
    """Return the logit of each of the dice. No other token can follow one."""
    return np.asarray(TEMPERATURE * np.log(np.roll(ODDS, DICE.index(die))))


def add_dice(embedding: np.ndarray, head: np.ndarray, channel: int) -> None:
    """Set the weights of the dice, in the residual stream's CHANNELS from this one on."""
    head[list(DICE)] = 0
    for face, token in enumerate(DICE):
        embedding[token, channel + face] = 1
        head[list(DICE), channel + face] = logits_after(token)
    reserve(embedding, head, channel + len(DICE), after=DICE, only=DICE)


def throws_in(tokens: Sequence[int]) -> list[int]:
    """Return the throw between each of these dice and the next."""
    return [(DICE.index(after) - DICE.index(before)) % len(DICE) for before, after in pairwise(tokens)]
