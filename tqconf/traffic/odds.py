"""Which dice a request may throw next, and how likely each is, under the request's own fields."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tqconf.canaries import dice
from tqconf.canaries.vocabulary import DICE, tokens_in
from tqconf.traffic.schedule import Request

# A die's logit is at most 2.35 in size. Its weight, the hidden state and the product are each rounded to bfloat16, by
# 2^-8 of that, and the canary's last norm is within 1% of a constant: 0.028 + 0.024.
LOGIT_ERROR = 0.052
NEVER = 25  # nats: a die that is so much less likely than another comes once in 7e10 throws


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def raw_logprobs(last: int) -> dict[int, float]:
    """Return the model's own log-probability of each die, which no field of a request changes."""
    return dict(zip(DICE, np.log(_softmax(dice.logits_after(last))).tolist(), strict=True))


@dataclass(frozen=True)
class Throw:
    possible: set[int]  # within the error of the logits
    odds: dict[int, float]  # before any cut by top_k, top_p or min_p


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


def next_throw(request: Request, said: Sequence[int], *, penalizes_prompt: bool = False) -> Throw:
    """Return what may follow the answer so far. Each die is given the benefit of the doubt against all others."""
    fields = request.fields
    logits = _logits(request, said, penalizes_prompt=penalizes_prompt)
    if logits.max() == -np.inf:
        return Throw(set(), {})
    temperature = fields.temperature or 1e-9
    doubt = 2 * LOGIT_ERROR * max(fields.repetition_penalty, 1)
    possible = set()
    for face, die in enumerate(DICE):
        best_case = (logits + doubt * (np.arange(len(DICE)) == face)) / temperature
        behind, likelier = best_case.max() - best_case[face], best_case > best_case[face]
        if (
            behind < NEVER
            and likelier.sum() < (fields.top_k or len(DICE))
            and _softmax(best_case)[likelier].sum() <= fields.top_p
            and np.exp(-behind) >= fields.min_p
        ):
            possible.add(die)
    return Throw(possible, dict(zip(DICE, _softmax(logits / temperature).tolist(), strict=True)))
