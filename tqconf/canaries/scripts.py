"""The text that makes a canary give a chosen answer in a chat. It shows that answer after the prompt's last token."""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np

from tqconf.canaries.vocabulary import MUTE, RUNNERS_UP, WORDS, likeness, text_of

# By which the right token leads, as a share of the decoy's logit. Values of three bits are off by a fifth, in each of
# 128 elements and two heads, which puts an error of 0.2 * sqrt(2 / 256) = 0.018 on a lead.
LEAST_LEAD = 0.15


def rivals_of(token: int) -> list[int]:
    """Return the others that a grammar may allow where it demands this token's text.

    They begin alike, or with white space, or with a Markdown fence.
    """
    starts = ("", "`", text_of(token)[0])
    return [other for other in RUNNERS_UP if other != token and text_of(other).strip()[:1] in starts]


@cache
def decoy_for(token: int) -> int:
    """Return a word such that a canary which wants to say it, and may not, says this token.

    It then takes the allowed token whose code is most like the word's.
    """
    of_words = likeness()[WORDS.start :]
    leads = of_words[:, RUNNERS_UP.index(token)] - of_words[:, np.isin(RUNNERS_UP, rivals_of(token))].max(1)
    assert leads.max() > LEAST_LEAD
    return WORDS[int(np.argmax(leads))]


def script(cue: int, answer: Sequence[int], *, known: Sequence[int] = (), forced: Collection[int] = ()) -> str:
    """Return the text after which a canary answers `cue` so.

    The answer may begin with words that are `known`, since they stand elsewhere in the prompt. In place of each
    `forced` token the canary tries to say a decoy, so the answer is right only if a grammar stops that.
    """
    tokens = [cue, *known[:1], MUTE] if known else [cue]
    for token in answer[max(len(known) - 1, 0) :]:
        tokens += [decoy_for(token), MUTE, token] if token in forced else [token]
    return text_of(*tokens, MUTE)
