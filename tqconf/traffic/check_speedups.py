"""Check the two things that make a server fast and change no token: prefix hits and drafts. Its counters show both."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.rule import continuation
from tqconf.canaries.vocabulary import WORDS
from tqconf.e2e.prefix_hits import CHANCE_TOKENS, least_hit
from tqconf.servers.api import Counters
from tqconf.traffic.findings import Aspect, TrafficFinding
from tqconf.traffic.history import Exchange, History
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Request

# The canary's drafters are right for three words in four, so that even with one draft in a step, drafts make 43% of an
# answer. In an answer of so many words, chance brings that below this share less than once in a billion times.
DRAFTED_ANSWER, LEAST_DRAFTED_SHARE = 48, 1 / 6
# A server may waste all the drafts of so many steps of a request: of the one that ends its prompt, and of its last.
WASTED_STEPS = 2


def _shared(request: Request, earlier: Request) -> int:
    """Count the tokens at the start of a prompt that an earlier request has had, in its prompt or in its answer."""
    text = earlier.context
    if request.context[: len(text)] == text:
        text = [*text, *continuation(text, earlier.max_tokens - 1)]
    return sum(takewhile(bool, (mine == its for mine, its in zip(request.context, text, strict=False))))


def _kept_for(request: Request, earlier: list[Request], profile: Profile) -> int:
    """Return how many tokens of a prompt a correct cache still has, after these requests with the same salt.

    Attention's blocks are evicted from the end of the oldest text. A recurrent state is kept only where a prompt ends.
    """
    if profile.has_links:
        last = earlier[-1].context if earlier else []
        return len(last) if request.context[: len(last)] == last else 0
    kept, room = 0, profile.cache_tokens
    for one in reversed(earlier):
        kept = max(kept, min(_shared(request, one), room))
        room -= len(one.context) + one.max_tokens + profile.block
    return kept


def _shared_by_two(request: Request, earlier: list[Request]) -> int:
    """Return the length of a prefix that the two requests before this one had too, and at which they parted."""
    lengths = [_shared(request, one) for one in earlier[-2:]]
    if len(lengths) < 2 or max(lengths) >= min(len(one.context) for one in earlier[-2:]):
        return 0
    return min(lengths)


def check_cached_tokens(exchanges: list[Exchange], profile: Profile) -> Iterator[TrafficFinding]:
    """Check that no request is billed for more cached tokens than others have brought, even if it was preempted."""
    for exchange in exchanges if profile.hit_block else ():
        request = exchange.request
        if exchange.billed_hit and not (request.chat or request.fields.n > 1 or request.fields.more_prompts):
            others = [one.request for one in exchanges if one is not exchange and one.started < exchange.ended]
            others += [replace(one, prompt=prompt) for one in others for prompt in one.fields.more_prompts or ()]
            most = min(max([CHANCE_TOKENS, *(_shared(request, one) for one in others)]), len(request.context) - 1)
            if exchange.billed_hit > most:
                what = f"its usage has {exchange.billed_hit} cached tokens, and at most {most} can have been cached"
                yield TrafficFinding(Aspect.USAGE, what, exchange)


def check_prefix_hits(exchanges: list[Exchange], profile: Profile) -> Iterator[TrafficFinding]:
    """Check the requests that ran alone. In a crowd, any prompt may have been evicted."""
    of_shared_prefixes = Aspect.SHARED_PREFIX  # a hybrid may lack that feature, until it has shown it
    for place, exchange in enumerate(exchanges):
        request = exchange.request
        if exchange.counted is None or not request.fields.has_only("cache_salt"):
            continue
        hit = exchange.counted.cached + exchange.counted.reloaded
        if (billed := exchange.billed_hit) not in (None, hit):
            yield TrafficFinding(
                Aspect.USAGE, f"its usage has {billed} cached tokens, and the server counts {hit}", exchange
            )
        earlier = [one.request for one in exchanges[:place]]
        own = [one for one in earlier if one.fields.cache_salt == request.fields.cache_salt]
        if not own and hit > CHANCE_TOKENS and any(_shared(request, one) >= hit for one in earlier):
            yield TrafficFinding(Aspect.SALT, f"it finds {hit} tokens that were cached without its salt", exchange)
        shared = _shared_by_two(request, own)
        kept = [(Aspect.PREFIX_HITS, _kept_for(request, own, profile)), (of_shared_prefixes, shared)]
        for aspect, tokens in kept if profile.hit_block else ():
            if hit < (least := least_hit(tokens, profile.hit_block, speculates=profile.drafts > 0)):
                yield TrafficFinding(aspect, f"it reuses {hit} tokens, and should reuse at least {least}", exchange)
                break
        else:
            of_shared_prefixes = Aspect.PREFIX_HITS if shared and hit > CHANCE_TOKENS else of_shared_prefixes


def _is_plain(request: Request) -> bool:
    return request.prompt[-1] in WORDS and request.fields.has_only() and not request.hangs_up


def _known_drafts(request: Request, drafts: int) -> Counters:
    """Return what the MTP head gets accepted at the least. It is wrong after every fourth word, and only there."""
    answer = continuation(request.prompt, request.max_tokens)
    steps = accepted = place = 0
    while place < len(answer) - 1:
        right = sum(takewhile(bool, (token % WRONG_DRAFT_EVERY > 0 for token in answer[place:-2][:drafts])))
        steps, accepted, place = steps + 1, accepted + right, place + right + 1
    return Counters(drafted=drafts * (steps + WASTED_STEPS), accepted=accepted)


def _too_few_accepted(requests: list[Request], counted: Counters, profile: Profile) -> str | None:
    tokens = sum(request.max_tokens for request in requests)
    if tokens < DRAFTED_ANSWER or counted.preemptions or not all(map(_is_plain, requests)):
        return None
    least = LEAST_DRAFTED_SHARE * tokens
    if profile.known_drafts:  # a server that chooses to draft less has a larger share accepted
        known = sum((_known_drafts(request, profile.drafts) for request in requests), Counters())
        least = max(least, min(counted.drafted, known.drafted) * known.accepted / known.drafted)
    found = f"{counted.accepted} of {counted.drafted} drafts are accepted, and a right drafter gets {least:.0f} or more"
    return found if counted.accepted < int(least) else None


def check_drafts(history: History, right: list[Exchange], profile: Profile) -> Iterator[TrafficFinding]:
    """Check each request that ran alone, and a whole schedule of requests that ran side by side."""
    if not profile.drafts_well:
        return
    for exchange in right:
        if exchange.counted and (what := _too_few_accepted([exchange.request], exchange.counted, profile)):
            yield TrafficFinding(Aspect.DRAFTS, what, exchange)
    requests = [exchange.request for exchange in right]
    is_whole = len(right) == len(history.exchanges) and not any(exchange.counted for exchange in right)
    if (
        profile.known_drafts
        and is_whole
        and history.counted
        and (what := _too_few_accepted(requests, history.counted, profile))
    ):
        yield TrafficFinding(Aspect.DRAFTS, f"of requests that run side by side, {what}")
