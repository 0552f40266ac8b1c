"""Shapes in a series of speeds that a median hides."""

from collections.abc import Sequence
from statistics import median

SLOW = 0.85  # a card that warms up loses about 4%, and a loss of a fifth has to be seen through noise
WINDOW = 5


def decay(rates: Sequence[float]) -> float | None:
    """The last runs' speed as a share of the first runs', if it is much lower and the speed never came back."""
    start, end = median(rates[:WINDOW]), median(rates[-WINDOW:])
    tail = rates[-max(WINDOW, len(rates) // 3) :]
    return end / start if end < SLOW * start and max(tail) < (start + end) / 2 else None


def cycle(rates: Sequence[float]) -> tuple[int, float] | None:
    """The period at which runs turn fast and slow, and the slow speed as a share of the fast.

    All but one run in twenty must be like the others of their phase, which 40 runs hardly ever are by chance.
    """
    for period in range(2, min(len(rates) // 2, 13) + 1):
        phases = [median(rates[phase::period]) for phase in range(period)]
        middle = (max(phases) + min(phases)) / 2
        fast = [rate for at, rate in enumerate(rates) if phases[at % period] >= middle]
        slow = [rate for at, rate in enumerate(rates) if phases[at % period] < middle]
        if min(len(fast), len(slow)) >= len(rates) / 5 and median(slow) < SLOW * median(fast):
            cut = (median(slow) + median(fast)) / 2
            if sum(rate >= cut for rate in slow) + sum(rate < cut for rate in fast) <= len(rates) // 20:
                return period, median(slow) / median(fast)
    return None


def unsteadiness(rates: Sequence[float]) -> tuple[str, str] | None:
    """A symptom and its description."""
    if found := cycle(rates):
        return "speed-cycles", f"in every {found[0]} runs, some fall to {found[1]:.0%} of the others' speed"
    if share := decay(rates):
        return "speed-decays", f"over {len(rates)} runs the speed falls to {share:.0%}, and stays there"
    return None
