"""Check what no single sampled token can show: that dice come at their odds, and that answers are independent."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations, pairwise
from statistics import fmean

from tqconf.canaries.dice import throws_in
from tqconf.canaries.vocabulary import DICE
from tqconf.traffic.check_answers import said_in
from tqconf.traffic.findings import Aspect, TrafficFinding
from tqconf.traffic.history import Exchange
from tqconf.traffic.odds import NEVER, Odds, next_throw
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Fields, Request

_ODDS_FIELDS = ("temperature", "top_k", "top_p", "min_p")  # with only these, each throw has the same odds
_LIKELIEST = DICE[1]  # after the first die


@dataclass(frozen=True)
class _Answer:
    exchange: Exchange
    dice: list[int]  # from the prompt's last one on

    def may_share_noise_with(self, other: "_Answer") -> bool:
        """Tell whether they may have one seed. The siblings of a request count on from its own."""
        mine, its = self.exchange.request.fields, other.exchange.request.fields
        return mine.seed is not None and its.seed is not None and abs(mine.seed - its.seed) < max(mine.n, its.n)


def _is_implausible(hits: int, tries: int, odds: Odds) -> bool:
    """Tell whether so many hits are too few or too many to come by chance. This is Chernoff's bound."""
    share = hits / max(tries, 1)
    nearest = min(max(share, odds.least), odds.most)
    parts = [(share, nearest), (1 - share, 1 - nearest)]
    return tries * sum(seen * math.log(seen / max(right, 1e-300)) for seen, right in parts if seen) > NEVER


def _repeats_an_earlier(answer: _Answer, earlier: list[_Answer]) -> bool:
    return any(one.exchange is not answer.exchange and one.may_share_noise_with(answer) for one in earlier)


def _throws(answers: list[_Answer]) -> Counter[int]:
    """Count how often each die is thrown, as if from the first."""
    independent = [one for place, one in enumerate(answers) if not _repeats_an_earlier(one, answers[:place])]
    return Counter(DICE[throw] for answer in independent for throw in throws_in(answer.dice))


def _wrong_odds(throws: Counter[int], odds: dict[int, Odds]) -> Iterator[str]:
    for die, own in odds.items():
        if _is_implausible(throws[die], throws.total(), own):
            yield f"a token with odds of {own.least:.0%} to {own.most:.0%} is {throws[die]} of {throws.total()}"


def _favoured_drafts(groups: list[tuple[Counter[int], dict[int, Odds]]]) -> Iterator[TrafficFinding]:
    """Count the likeliest throw under all settings together. It is what drafters guess, so a slight bias adds up."""
    if tries := sum(throws.total() for throws, _ in groups):
        hits = sum(throws[_LIKELIEST] for throws, _ in groups)
        mean = Odds(*(sum(throws.total() * odds[_LIKELIEST][end] for throws, odds in groups) / tries for end in (0, 1)))
        if _is_implausible(hits, tries, mean):
            right = f"{mean.least * tries:.0f} to {mean.most * tries:.0f}"
            yield TrafficFinding(
                Aspect.SAMPLING, f"{hits} of {tries} sampled tokens are the likeliest, and not {right}"
            )


def _biased_odds(exchanges: list[Exchange]) -> Iterator[TrafficFinding]:
    """Count how often a bias's favourite comes. A large one shows a wrong temperature far sooner than plain dice do."""
    hits, odds = 0, []
    biased = [one for one in exchanges if one.request.fields.logit_bias]
    for exchange in biased:
        request, bias = exchange.request, exchange.request.fields.logit_bias or {}
        favourite, said = max(bias, key=bias.__getitem__), said_in(exchange.choices[0], request)
        hits += said.count(favourite)
        odds += [next_throw(request, said[:place]).get(favourite, Odds(0, 0)) for place in range(len(said))]
    if odds and _is_implausible(hits, len(odds), mean := Odds(*map(fmean, zip(*odds, strict=True)))):
        right = f"{mean.least * len(odds):.0f} to {mean.most * len(odds):.0f}"
        yield TrafficFinding(Aspect.SAMPLING, f"a biased token is {hits} of {len(odds)}, and not {right}", biased[0])


def _repeated_noise(answers: list[_Answer], at_most: Odds) -> Iterator[str]:
    """No guess at a throw is right more often than the likeliest comes, unless random numbers are used twice."""
    for answer in answers:
        last_time: dict[int, int] = {}
        repeats = []
        for die, following in pairwise(answer.dice):
            repeats += [last_time[die] == following] if die in last_time else []
            last_time[die] = following
        if _is_implausible(sum(repeats), len(repeats), at_most):
            yield f"in one answer, {sum(repeats)} of {len(repeats)} tokens are followed as they were the last time"
    for one, other in combinations(answers, 2):
        if one.exchange is other.exchange or not one.may_share_noise_with(other):
            same = [mine == its for mine, its in zip(one.dice[1:], other.dice[1:], strict=False)]
            if _is_implausible(sum(same), len(same), at_most):
                yield f"two answers that should be independent share {sum(same)} of {len(same)} tokens"


def _unrepeated_seeds(sampled: list[Exchange], profile: Profile) -> Iterator[TrafficFinding]:
    """Check that a seed repeats an answer. In a crowd, drafts may differ and change it."""
    seeded = [one for one in sampled if one.request.fields.seed is not None and (one.counted or not profile.drafts)]
    for one, other in combinations(seeded, 2):
        is_repeat = replace(one.request, wait_seconds=0) == replace(other.request, wait_seconds=0)
        if is_repeat and one.choices != other.choices:
            yield TrafficFinding(Aspect.SAMPLING, "the same request and seed have got another answer before", other)


def check_sampling(exchanges: list[Exchange], profile: Profile) -> Iterator[TrafficFinding]:
    sampled = [one for one in exchanges if one.request.prompt[-1] in DICE and one.request.fields.temperature]
    yield from _biased_odds([one for one in sampled if one.request.fields.has_only("temperature", "logit_bias")])
    sampled = [one for one in sampled if one.request.fields.has_only(*_ODDS_FIELDS, "n", "seed", "logprobs")]
    yield from _unrepeated_seeds(sampled, profile)
    alike = defaultdict(list)
    for exchange in sampled:
        request = exchange.request
        settings = tuple(getattr(request.fields, name) for name in _ODDS_FIELDS)
        for choice in exchange.choices.values():
            alike[settings].append(_Answer(exchange, [request.prompt[-1], *said_in(choice, request)]))
    groups = []
    for settings, answers in alike.items():
        odds = next_throw(Request([DICE[0]], 1, Fields(**dict(zip(_ODDS_FIELDS, settings, strict=True)))), [])
        groups.append((throws := _throws(answers), odds))
        at_most = Odds(0, odds[_LIKELIEST].most)
        if what := next(chain(_wrong_odds(throws, odds), _repeated_noise(answers, at_most)), None):
            yield TrafficFinding(Aspect.SAMPLING, f"among the answers with these settings, {what}", answers[0].exchange)
            return
    yield from _favoured_drafts(groups)
