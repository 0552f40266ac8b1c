"""What log-probabilities tell about the cache that they were read from.

Only decode steps count: a first token comes from prefill, which may never touch the cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tqconf.canaries import Canary
from tqconf.canaries.vocabulary import CODE, SIZE, codes, tokens_in
from tqconf.outcomes.errors import Inconclusive
from tqconf.servers.api import Reply

TOP = 20  # the most that vLLM gives by default
FEWEST_STEPS = 8


@dataclass(frozen=True)
class Readout:
    strength: float  # the logit of the answer, which follows the attention scores
    value_error: float  # root mean square, relative to the value


class NoLogprobs(Inconclusive):
    """The server gives no log-probabilities at all."""


def decode_steps(replies: Sequence[Reply]) -> list[dict[str, float]]:
    """Return the log-probabilities of each decode step that has any. llama-server has none for an accepted draft."""
    if not any(step for reply in replies for step in reply.logprobs):
        raise NoLogprobs("the server gives no log-probabilities")
    return [step for reply in replies for step in reply.logprobs[1:] if step]


def require_enough(steps: Sequence[object]) -> None:
    if len(steps) < FEWEST_STEPS:
        raise Inconclusive(f"log-probabilities could be used for only {len(steps)} decode steps")


def read_canary(canary: Canary, replies: Sequence[Reply]) -> Readout:
    """Measure the strength of a canary's answers, and the error of the values that it read.

    A token's logit is its code times the value that attention fetched. So a line through the top logits, against each
    code's overlap with the answer's, has the strength as its slope. What lies off the line is the value's error.
    """
    slopes, residuals = [], []
    for step in decode_steps(replies):
        top = {ids[0]: logprob for text, logprob in step.items() if len(ids := tokens_in(text)) == 1}
        top = {token: logprob for token, logprob in top.items() if 0 <= token < SIZE and logprob > -60}
        if len(top) > TOP // 2:
            overlap = codes()[list(top)] @ codes()[max(top, key=top.__getitem__)] / CODE
            (slope, _), (squares,), *_ = np.polyfit(overlap, list(top.values()), 1, full=True)
            slopes.append(slope)
            residuals.append(squares / (len(top) - 2) / slope**2)
    require_enough(slopes)
    return Readout(float(np.mean(slopes)), math.sqrt(np.mean(residuals) * CODE * canary.kv_heads))
