"""The text on which quality is measured, and which passages of it are read at which depth."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tqconf.e2e.text_prompts import filler
from tqconf.outcomes.errors import Inconclusive
from tqconf.paths import FIXTURES
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import read_text

SHALLOW, DEEP = 256, 8192  # tokens before a passage, where the context allows
LONGEST_CONTEXT = 2 * DEEP  # a longer one changes nothing
PASSAGE_TOKENS = 480
STRIDE = 4  # tokens from one request to the next: one for the decode step, and enough for a prefill's own kernel
LEAST_TOKENS, MOST_TOKENS = 2 * PASSAGE_TOKENS, 12 * PASSAGE_TOKENS  # in all passages together
LEAST_CHARACTERS, MOST_CHARACTERS = 2_000, 80_000
MOST_FILE_MIB = 64

Tokenize = Callable[[str, bool], list[int]]  # of a text, with or without the tokens that start every prompt


@dataclass(frozen=True)
class Passage:
    tokens: tuple[int, ...]  # what comes before the passage, and then the passage itself
    depth: int  # the number of tokens before it

    @property
    def stops(self) -> range:
        """The length of each prompt. The token after it is the input of a decode step."""
        return range(self.depth, len(self.tokens), STRIDE)


def load_text(path: Path | None) -> str:
    """Return the start of the user's text, or else the suite's own."""
    text = read_text(path or FIXTURES / "quality-text.txt", MOST_FILE_MIB)
    if len(text) < LEAST_CHARACTERS:
        raise BadInput(f"{path} is too short to measure quality on: give a text of 1,500 words or more")
    return text[:MOST_CHARACTERS]


def passages_of(text: str, tokenize: Tokenize, context: int) -> list[Passage]:
    """Spread passages evenly over the text, the shallow ones first. Filler stands in for a past that the text lacks."""
    deepest = min(DEEP, context // 2)
    shallowest = min(SHALLOW, deepest)
    depths = [shallowest, round(math.sqrt(shallowest * deepest)), deepest]
    length = min(PASSAGE_TOKENS, deepest - STRIDE)
    if length < STRIDE:
        raise Inconclusive(f"a context of {context} tokens is too short to measure quality in")
    words = tokenize(text, False)
    count = min(len(words) - shallowest, MOST_TOKENS) // length
    if len(words) - shallowest < LEAST_TOKENS:
        raise Inconclusive(f"the text has only {len(words)} tokens: give --tq-text a text of 1,500 words or more")

    marked = tokenize("The", True)
    opening = marked[: marked.index(tokenize("The", False)[0])]  # such as BOS, without which some models are lost
    past = tokenize(filler(2 * deepest, random.Random("quality")) + "\n\n", False)
    passages = []
    for index in range(count):
        depth = depths[round(index * (len(depths) - 1) / (count - 1))]
        start = len(past) + shallowest + index * ((len(words) - shallowest) // count)
        own = (past + words)[max(start - depth + len(opening), 0) : start + length]
        passages.append(Passage((*opening, *own), len(opening) + len(own) - length))
    return passages
