"""Shrink a failing schedule to the fewest requests that still fail."""

from collections.abc import Callable, Iterator

from tqconf.traffic.history import Exchange, History
from tqconf.traffic.schedule import Request, Schedule

CONFIRMATIONS = 2  # a smaller schedule has to fail so often in a row, since it may fail only by luck of timing


class OutOfTime(Exception):
    """Raised by a replay, to end the search with what it has found."""


def likely_parts(schedule: Schedule, history: History, culprit: Exchange) -> Iterator[list[Request]]:
    """Yield guesses, the smallest first: the request that went wrong, with its past, and with its company."""
    own = culprit.request
    session = next(session for session in schedule.sessions if any(request is own for request in session))
    past = session[: next(place for place, request in enumerate(session) if request is own)]
    yield [own]
    if past:
        yield [past[-1], own]
    company = [one.request for one in history.exchanges if one is not culprit and one.overlaps(culprit)]
    if company:
        yield [own, *company[-4:]]
        yield [own, *company]


def shrink(schedule: Schedule, suspects: list[list[Request]], fails: Callable[[Schedule], bool]) -> Schedule:
    """Try the suspected parts, and then drop ever smaller stretches of the requests for as long as it still fails."""
    kept = schedule.requests

    def still_fails(requests: list[Request]) -> bool:
        return 0 < len(requests) < len(kept) and all(fails(schedule.only(requests)) for _ in range(CONFIRMATIONS))

    try:
        kept = next(filter(still_fails, suspects), kept)
        size = len(kept) // 2
        while size:
            for start in reversed(range(0, len(kept), size)):
                if still_fails(rest := kept[:start] + kept[start + size :]):
                    kept = rest
            size //= 2
    except OutOfTime:
        pass
    return schedule.only(kept)
