"""Which dice a request may throw next, and how likely each is, under the request's own fields."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tqconf.canaries import dice
from tqconf.canaries.vocabulary import DICE, tokens_in
from tqconf.traffic.schedule import Fields, Request

# A die's logit is at most 2.35 in size. Its weight, the hidden state and the product are each rounded to bfloat16, by
# 2^-8 of that, and the canary's last norm is within 1% of a constant: 0.028 + 0.024.
LOGIT_ERROR = 0.052
NEVER = 25  # nats: a die that is so much less likely than another comes once in 7e10 throws


class Odds(NamedTuple):
    least: float
    most: float


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def raw_logprobs(last: int) -> dict[int, float]:
    """Return the model's own log-probability of each die, which no field of a request changes."""
    return dict(zip(DICE, np.log(_softmax(dice.logits_after(last))).tolist(), strict=True))


def _forbidden(request: Request, said: Sequence[int]) -> set[int]:
    fields = request.fields
    forbidden = set(DICE) - set(fields.allowed_token_ids or DICE)
    if fields.structured_outputs:
        forbidden |= set(DICE).difference(*fields.structured_outputs[len(said) : len(said) + 1])
    if len(said) < fields.min_tokens:
        forbidden |= set(fields.stop_token_ids or ())
    for *start, last in filter(None, map(tokens_in, fields.bad_words or ())):
        if start == list(said[len(said) - len(start) :]):
            forbidden.add(last)
    return forbidden


def _logits(request: Request, said: Sequence[int], *, penalizes_prompt: bool) -> np.ndarray:
    """Return the dice's logits after bias and penalties, in the order in which vLLM and llama.cpp apply them."""
    fields, context = request.fields, request.context
    logits = dice.logits_after((said or context)[-1]) + [(fields.logit_bias or {}).get(die, 0) for die in DICE]
    in_prompt, in_answer = (np.array([list(tokens).count(die) for die in DICE]) for tokens in (context, said))
    scale = np.where(in_prompt + in_answer > 0, fields.repetition_penalty, 1)
    logits = np.where(logits > 0, logits / scale, logits * scale)
    counts = in_answer + in_prompt * penalizes_prompt
    logits -= fields.frequency_penalty * counts + fields.presence_penalty * (counts > 0)
    return np.where(np.isin(DICE, list(_forbidden(request, said))), -np.inf, logits)


def _is_kept(logits: np.ndarray, face: int, error: float, fields: Fields) -> bool:
    """Tell whether a die survives min_p, top_k and top_p, if each logit is off by `error` in its favour."""
    lead = np.delete(logits, face) - logits[face] - 2 * error  # of the other dice over this one
    likelier, top_k = lead[lead > 0], fields.top_k or len(DICE)
    best = likelier.max(initial=0)
    if len(likelier) >= top_k or best > NEVER or np.exp(-best) < fields.min_p:
        return False
    # top_p counts only the dice that the other two cuts have left, and each of those behind this one helps it.
    behind = np.exp(np.minimum(np.sort(lead[lead <= 0])[::-1][: top_k - len(likelier) - 1] + 2 * error, NEVER))
    ahead = np.exp(likelier).sum()
    return bool(ahead <= fields.top_p * (ahead + 1 + behind[behind >= fields.min_p * np.exp(best)].sum()))


def next_throw(request: Request, said: Sequence[int], *, penalizes_prompt: bool = False) -> dict[int, Odds]:
    """Return the dice that may follow the answer so far, with their odds. Each gets the benefit of the doubt."""
    fields = request.fields
    temperature = fields.temperature or 1e-9
    logits = _logits(request, said, penalizes_prompt=penalizes_prompt) / temperature
    error = LOGIT_ERROR * max(fields.repetition_penalty, 1) / temperature
    allowed: list[int] = np.flatnonzero(logits > -np.inf).tolist()
    possible = [face for face in allowed if _is_kept(logits, face, error, fields)]
    certain = [face for face in possible if _is_kept(logits, face, -error, fields)]

    def share(face: int, rivals: list[int], error: float) -> float:
        return float(_softmax(np.array([logits[face] + 2 * error, *(logits[one] for one in rivals if one != face)]))[0])

    return {
        DICE[face]: Odds(share(face, possible, -error) * (face in certain), share(face, certain, error))
        for face in possible
    }
