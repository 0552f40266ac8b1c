"""Find where an outcome changes along a line of builds, of which some cannot be judged."""

from collections.abc import Callable
from itertools import pairwise

Outcomes = dict[int, bool | None]  # by a build's place in the line; None if it could not be judged
MOST_BLIND_TRIES = 9  # the two ends, and each eighth between them


def changes(outcomes: Outcomes) -> list[tuple[int, int]]:
    """Return the pairs of judged builds that differ, and have no judged build between them."""
    judged = [place for place in sorted(outcomes) if outcomes[place] is not None]
    return [(before, after) for before, after in pairwise(judged) if outcomes[before] != outcomes[after]]


def _gaps_to_try(outcomes: Outcomes) -> list[tuple[int, int]]:
    """Return the runs of untried builds that are worth a try, each as the tried builds on both sides.

    A gap whose sides differ always is. Any other is a guess: a fault may have come and gone in it, or it may hold a
    build that can be judged among some that cannot. Guesses are limited, since there may be thousands of commits.
    """
    gaps = [(start, stop) for start, stop in pairwise(sorted(outcomes)) if stop - start > 1]
    guesses = len(outcomes)
    if found := changes(outcomes):
        gaps = [gap for gap in gaps if any(before <= gap[0] < after for before, after in found)]
        guesses = sum(before < place < after for place in outcomes for before, after in found)
    return [(start, stop) for start, stop in gaps if outcomes[start] != outcomes[stop] or guesses < MOST_BLIND_TRIES]


def search(count: int, judge: Callable[[int], bool | None]) -> Outcomes:
    """Judge both ends of a line of two or more builds, and then halve the widest gap until none is worth a try."""
    outcomes = {place: judge(place) for place in (0, count - 1)}
    while gaps := _gaps_to_try(outcomes):
        start, stop = max(gaps, key=lambda gap: gap[1] - gap[0])
        middle = (start + stop) // 2
        outcomes[middle] = judge(middle)
    return outcomes
