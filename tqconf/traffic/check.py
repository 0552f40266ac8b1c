"""Check a history. This is a pure function of it, and of what is known of the server."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from tqconf.canaries.vocabulary import DICE
from tqconf.traffic.check_answers import check_answers, said_in
from tqconf.traffic.check_chats import may_be_the_models
from tqconf.traffic.check_speedups import check_drafts, check_prefix_hits
from tqconf.traffic.findings import Aspect, TrafficFinding
from tqconf.traffic.history import Exchange, History
from tqconf.traffic.odds import LOGIT_ERROR, NEVER, next_throw
from tqconf.traffic.profile import Profile

ENDLESS = 3000  # tokens: no server needs so many steps to notice that a client has left


def _randomness(sampled: list[Exchange]) -> Iterator[TrafficFinding]:
    """Check that the likeliest die comes as often as it should, which no single throw can show."""
    throws = found = expected = doubt = 0.0
    for exchange in sampled:
        request = exchange.request
        for said in (said_in(choice, request) for choice in exchange.choices.values()):
            for place, die in enumerate(said):
                odds = next_throw(request, said[:place]).odds
                best = max(odds.values())
                throws += 1
                found += odds[die] == best
                expected += best
                doubt += best * (1 - best) * 2 * LOGIT_ERROR / request.fields.temperature
    if abs(found - expected) > doubt + math.sqrt(NEVER * throws / 2):  # Hoeffding's bound
        what = f"{found:.0f} of {throws:.0f} sampled tokens are the likeliest one, and not about {expected:.0f}"
        yield TrafficFinding(Aspect.SAMPLING, what)


def _seeds(sampled: list[Exchange], profile: Profile) -> Iterator[TrafficFinding]:
    """Check that siblings differ, and that a seed repeats an answer. In a crowd, drafts may differ and change it."""
    for exchange in sampled:
        request, texts = exchange.request, [choice.text for choice in exchange.choices.values()]
        # At this temperature two throws agree one time in five, so ten of them once in ten million times.
        if request.fields.temperature >= 1 and request.max_tokens >= 10 and len(set(texts)) < len(texts):
            yield TrafficFinding(Aspect.SAMPLING, "two of its sampled answers are the same", exchange)
    seeded = [one for one in sampled if one.request.fields.seed is not None and (one.counted or not profile.drafts)]
    for one, other in combinations(seeded, 2):
        is_repeat = replace(one.request, wait_seconds=0) == replace(other.request, wait_seconds=0)
        if is_repeat and one.choices != other.choices:
            yield TrafficFinding(Aspect.SAMPLING, "the same request and seed have got another answer before", other)


def _idle(history: History) -> Iterator[TrafficFinding]:
    before, after = history.load_before, history.load_after
    if before and after and after.exceeds(before):
        load = f"{after.requests} are running or waiting, and {after.cache_used:.1%} of the cache is in use"
        yield TrafficFinding(Aspect.IDLE, f"after the last request has ended, {load}")
    requests = [exchange.request for exchange in history.exchanges]
    awaited = sum(one.max_tokens * one.fields.n for one in requests if one.hang_up_after_seconds is None)
    endless = [one.max_tokens for one in requests if one.hang_up_after_seconds is not None and one.max_tokens > ENDLESS]
    if endless and history.counted and history.counted.generated >= awaited + 0.9 * sum(endless):
        yield TrafficFinding(
            Aspect.IDLE, f"it has made {history.counted.generated} tokens, most of them for clients that had left"
        )


def check(history: History, profile: Profile) -> list[TrafficFinding]:
    """Return all that is wrong. An answer that is wrong in itself is left out of the checks across requests."""
    findings = [finding for exchange in history.exchanges for finding in check_answers(exchange, profile)]
    if any(finding.aspect is Aspect.TOKENS for finding in findings):  # the model is at fault, so blame no parser
        findings = [replace(one, aspect=Aspect.TOKENS) if may_be_the_models(one) else one for one in findings]
    wrong = {id(finding.exchange) for finding in findings}
    right = [one for one in history.exchanges if not (id(one) in wrong or one.refusal or one.request.hangs_up)]
    right = [one for one in right if not one.request.chat]  # the checks below know only answers that run to max_tokens
    sampled = [
        one
        for one in right
        if one.request.prompt[-1] in DICE
        and one.request.fields.temperature
        and one.request.fields.has_only("temperature", "n", "seed", "logprobs")
    ]
    findings += [*_randomness(sampled), *_seeds(sampled, profile), *_idle(history)]
    return [*findings, *check_prefix_hits(right, profile), *check_drafts(history, right, profile)]
