"""Make a server read a text, and keep what it expects next, after prefill and after a decode step.

No OpenAI request makes a server decode a given text. So each request has a piece of the text as its prompt, and asks
for two tokens, of which the first is forced to be the text's own. The odds of the first come from prefill. Those of
the second come from a decode step whose input is the same on every server. The prefix cache keeps this cheap.
"""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from tqconf.e2e.control_record import recorded
from tqconf.e2e.logits import TOP, NoLogprobs
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.quality.passages import Passage, passages_of
from tqconf.servers.client import Client, openai_format

Odds = dict[int, float]  # the log-probabilities of the likeliest tokens, by id
IMPOSSIBLE = -9999  # what vLLM sends for minus infinity


@dataclass(frozen=True)
class Stop:
    """What a server expects at one place of a passage."""

    prefill: Odds
    decode: Odds


Reading = list[tuple[Passage, dict[int, Stop]]]  # each passage, with its stops by the length of their prompt


def _tokenize(client: Client, text: str, special: bool) -> list[int]:
    body = {"model": client.info().model, "prompt": text, "add_special_tokens": special}
    body |= {"content": text, "add_special": special, "parse_special": False}  # llama-server's names
    tokens = client.transport.optional_json("/tokenize", body).get("tokens")
    if not isinstance(tokens, list) or not tokens:
        raise NoLogprobs("the server does not answer at /tokenize, so it cannot be made to read a text")
    return tokens


def _id(name: str) -> int:
    if not (number := name.removeprefix("token_id:")).isdecimal() or number == name:
        raise NoLogprobs("the server's log-probabilities do not name the tokens' ids")
    return int(number)


def _steps(logprobs: dict[str, Any]) -> list[tuple[int, dict[int, float | None]]]:
    """Return the token of each step, and the odds that it was chosen from."""
    if "content" in logprobs:
        return [(s["id"], {top["id"]: top["logprob"] for top in s["top_logprobs"]}) for s in logprobs["content"]]
    steps = zip(logprobs.get("tokens") or [], logprobs.get("top_logprobs") or [], strict=False)
    return [(_id(token), {_id(name): value for name, value in (top or {}).items()}) for token, top in steps]


def _likeliest(odds: dict[int, float | None], *, is_control: bool) -> Odds:
    """Drop the forced token, which vLLM lists however unlikely it is, and check that these are the model's own odds."""
    numbers = {token: value for token, value in odds.items() if value is not None and not math.isnan(value)}
    if len(numbers) < len(odds):
        failure = Violation("probabilities-differ", "the server gives log-probabilities that are not numbers")
        raise blame_by_control(failure, control_passes=not is_control, if_shared=Inconclusive)
    ranked = sorted(numbers.items(), key=lambda item: -item[1])[:TOP]
    top = {token: value for token, value in ranked if value > IMPOSSIBLE}
    if len(top) == 1 or sum(math.exp(min(value, 1)) for value in top.values()) > 1.05:  # once forced, or plain logits
        raise Inconclusive("the server's log-probabilities are not the model's own: is --logprobs-mode set?")
    return top


def _can_be_said(client: Client, token: int) -> bool:
    """llama-server answers HTTP 500 if it is made to say only a part of a character."""
    text = client.detokenize(token)
    return bool(text) and "\N{REPLACEMENT CHARACTER}" not in text


def _read_passage(client: Client, passage: Passage, offered: set[str]) -> dict[int, Stop]:
    body: dict[str, Any] = {"model": client.info().model, "max_tokens": 2, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": TOP, "return_tokens_as_token_ids": True, "cache_salt": os.urandom(8).hex()}
    places = [at for at in passage.stops if _can_be_said(client, passage.tokens[at])]
    stops = {}
    for at in places:
        token = passage.tokens[at]
        # Some releases of vLLM refuse a bias under speculation.
        forcing = {"allowed_token_ids": [token]} if "allowed_token_ids" in offered else {"logit_bias": {token: 100}}
        own = {"prompt": passage.tokens[:at], "cache_prompt": at > places[0]}  # nothing is left of earlier runs
        (answer,) = client.events_of(body | forcing | own, passage.tokens[:at])
        with openai_format():
            steps = _steps(answer["choices"][0].get("logprobs") or {})
            odds = [_likeliest(top, is_control=client.transport.is_control) for _, top in steps]
        if len(steps) == 2 and steps[0][0] == token and all(odds):
            stops[at] = Stop(*odds)
    if places and not stops:
        raise NoLogprobs("the server gives no log-probabilities for two steps, or cannot be made to say a token")
    return stops


@recorded
def read(server: ServerUnderTest, text: str, context: int) -> Reading:
    client = server.http_client()
    offered = server.spec.engine.fields_offered(client.transport) if server.spec.engine else set()
    passages = passages_of(text, partial(_tokenize, client), context)
    return [(passage, _read_passage(client, passage, offered)) for passage in passages]
