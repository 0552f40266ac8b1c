"""Check who is served first: the most urgent request, and among equals the one that came first."""

from collections.abc import Iterator
from itertools import pairwise, permutations

from tqconf.traffic.findings import Aspect, TrafficFinding
from tqconf.traffic.history import Exchange
from tqconf.traffic.profile import Profile

# Clients see only their own clocks. So a finding needs clear gaps, and a trial reports it only if it comes again.
LAG_SECONDS = 0.1  # between a client and the scheduler
CLEAR_STEPS = 6  # in which one request is served and the other is not
SHORT_PROMPT = 256  # tokens. The first token of a longer one may come well after its start.


def _ranks_before(one: Exchange, other: Exchange, profile: Profile) -> bool:
    mine, its = one.request.fields.priority, other.request.fields.priority
    if profile.policy == "priority" and mine != its:
        return mine < its
    return one.started + LAG_SECONDS < other.started


def _steps_between(exchange: Exchange, start: float, end: float) -> int:
    return sum(start + LAG_SECONDS < arrival < end for arrival in exchange.arrivals)


def _passed_over(one: Exchange, other: Exchange) -> str | None:
    """Tell how the other request was served in place of this one. A running request need not yield to a waiting one."""
    first = one.arrivals[0]
    are_short = max(len(one.request.prompt), len(other.request.prompt)) <= SHORT_PROMPT
    is_later = are_short and other.arrivals[0] > one.started + 2 * LAG_SECONDS
    if is_later and _steps_between(other, one.started, first) >= CLEAR_STEPS:
        return "it waits, and a request that ranks behind it is started first"
    if any(_steps_between(other, *pause) >= CLEAR_STEPS for pause in pairwise(one.arrivals)):
        return "it is preempted, and a request that ranks behind it goes on"
    return None


def check_order(exchanges: list[Exchange], profile: Profile) -> Iterator[TrafficFinding]:
    """Check a schedule of plain streams. Other fields may rightly delay a request, or hold back its text."""
    if profile.policy and all(one.request.fields.stream for one in exchanges):
        plain = [one for one in exchanges if one.request.fields.has_only("priority") and one.arrivals]
        for one, other in permutations(plain, 2):
            if _ranks_before(one, other, profile) and (what := _passed_over(one, other)):
                yield TrafficFinding(Aspect.ORDER, what, one)
