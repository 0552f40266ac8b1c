"""Check a history. This is a pure function of it, and of what is known of the server."""

import math
from collections.abc import Iterator
from itertools import combinations, pairwise

from tqconf.canaries.vocabulary import DICE, WORDS
from tqconf.e2e.prefix_hits import CHANCE_TOKENS, least_hit
from tqconf.traffic.check_answers import check_answers, said_in
from tqconf.traffic.findings import Aspect, Finding
from tqconf.traffic.history import Exchange, History
from tqconf.traffic.odds import LOGIT_ERROR, NEVER, next_throw
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Request

# The canary's drafters are right for three words in four, so that even with one draft in a step, drafts make 43% of an
# answer. In an answer of so many words, chance brings that below this share less than once in a billion times.
DRAFTED_ANSWER, LEAST_DRAFTED_SHARE = 48, 1 / 6
ENDLESS = 3000  # tokens: no server needs so many steps to notice that a client has left


def _has_only(request: Request, *fields: str) -> bool:
    return request.fields.given().keys() <= {"stream", *fields}


def _prefix_cache(exchanges: list[Exchange], profile: Profile) -> Iterator[Finding]:
    """Check the hits of requests that ran alone. In a crowd, any prompt may have been evicted."""
    salts = {exchange.request.fields.cache_salt for exchange in exchanges[:1]}
    for before, exchange in pairwise(exchanges):
        past, salt = before.request.context, exchange.request.fields.cache_salt
        is_new_salt = salt not in salts
        salts.add(salt)
        if exchange.counted is None or exchange.request.context[: len(past)] != past:
            continue
        hit = exchange.counted.cached + exchange.counted.reloaded
        billed = (exchange.usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        if billed not in (None, hit):
            yield Finding(Aspect.USAGE, f"its usage has {billed} cached tokens, and the server counts {hit}", exchange)
        if is_new_salt and hit > CHANCE_TOKENS:
            yield Finding(Aspect.SALT, f"it finds {hit} tokens that were cached without its salt", exchange)
        least = least_hit(len(past), profile.hit_block, speculates=profile.drafts > 0)
        if profile.hit_block and salt == before.request.fields.cache_salt and hit < least:
            what = f"it reuses {hit} tokens of the request just before it, and should reuse at least {least}"
            yield Finding(Aspect.PREFIX_HITS, what, exchange)


def _drafts(exchanges: list[Exchange]) -> Iterator[Finding]:
    for exchange in exchanges:
        request, counted = exchange.request, exchange.counted
        is_telling = request.prompt[-1] in WORDS and _has_only(request) and request.max_tokens >= DRAFTED_ANSWER
        if counted and is_telling and counted.accepted < LEAST_DRAFTED_SHARE * request.max_tokens:
            what = f"{counted.accepted} of {counted.drafted} drafts are accepted, in {request.max_tokens} tokens"
            yield Finding(Aspect.DRAFTS, what, exchange)


def _randomness(sampled: list[Exchange]) -> Iterator[Finding]:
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
        yield Finding(Aspect.SAMPLING, what)


def _seeds(sampled: list[Exchange]) -> Iterator[Finding]:
    """Check that siblings differ, and that a seed repeats an answer. In a crowd, drafts may differ and change it."""
    for exchange in sampled:
        request, texts = exchange.request, [choice.text for choice in exchange.choices.values()]
        # At this temperature two throws agree one time in five, so ten of them once in ten million times.
        if request.fields.temperature >= 1 and request.max_tokens >= 10 and len(set(texts)) < len(texts):
            yield Finding(Aspect.SAMPLING, "two of its sampled answers are the same", exchange)
    seeded = [one for one in sampled if one.counted and one.request.fields.seed is not None]
    for one, other in combinations(seeded, 2):
        if one.request == other.request and one.choices != other.choices:
            yield Finding(Aspect.SAMPLING, "the same request and seed, sent alone again, get another answer", other)


def _idle(history: History) -> Iterator[Finding]:
    before, after = history.load_before, history.load_after
    if before and after and after.exceeds(before):
        load = f"{after.requests} are running or waiting, and {after.cache_used:.1%} of the cache is in use"
        yield Finding(Aspect.IDLE, f"after the last request has ended, {load}")
    requests = [exchange.request for exchange in history.exchanges]
    awaited = sum(one.max_tokens * one.fields.n for one in requests if one.hang_up_after_seconds is None)
    endless = [one.max_tokens for one in requests if one.hang_up_after_seconds is not None and one.max_tokens > ENDLESS]
    if endless and history.counted and history.counted.generated >= awaited + 0.9 * sum(endless):
        yield Finding(
            Aspect.IDLE, f"it has made {history.counted.generated} tokens, most of them for clients that had left"
        )


def check(history: History, profile: Profile) -> list[Finding]:
    """Return all that is wrong. An answer that is wrong in itself is left out of the checks across requests."""
    findings = [finding for exchange in history.exchanges for finding in check_answers(exchange, profile)]
    wrong = {id(finding.exchange) for finding in findings}
    right = [one for one in history.exchanges if not (id(one) in wrong or one.refusal or one.request.hangs_up)]
    sampled = [
        one
        for one in right
        if one.request.prompt[-1] in DICE
        and one.request.fields.temperature
        and _has_only(one.request, "temperature", "n", "seed", "logprobs")
    ]
    findings += [*_prefix_cache(right, profile), *_randomness(sampled), *_seeds(sampled), *_idle(history)]
    return [*findings, *_drafts(right)] if profile.drafts_well else findings
