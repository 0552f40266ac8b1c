"""Shapes in a series of speeds that a median hides."""

from collections.abc import Sequence
from statistics import fmean, median, quantiles, variance

from tqconf.spec.floors import SLOWER

WINDOW, LONGEST_PERIOD = 5, 13
# The share of the variance that a cycle may leave. By an F test, forty runs of noise leave so little once in 10,000.
UNEXPLAINED = 0.4


def decay(rates: Sequence[float]) -> float | None:
    """Return the last runs' speed as a share of the first runs', if it is much lower and the speed never came back."""
    start, end = median(rates[:WINDOW]), median(rates[-WINDOW:])
    tail = rates[-max(WINDOW, len(rates) // 3) :]
    return end / start if end < SLOWER * start and max(tail) < (start + end) / 2 else None


def cycle(rates: Sequence[float]) -> tuple[int, float] | None:
    """Return the period at which runs turn fast and slow, and the slow speed as a share of the fast."""
    lowest, *_, highest = quantiles(rates, n=7)
    clipped = [min(max(rate, lowest), highest) for rate in rates]  # so that one stall hides nothing
    for period in range(2, min(len(rates) // 2, LONGEST_PERIOD) + 1):
        phases = [fmean(clipped[phase::period]) for phase in range(period)]
        left = sum((rate - phases[at % period]) ** 2 for at, rate in enumerate(clipped)) / (len(rates) - period)
        if left < UNEXPLAINED * variance(clipped):
            middle = (max(phases) + min(phases)) / 2
            slow = median(rate for at, rate in enumerate(rates) if phases[at % period] <= middle)
            fast = median(rate for at, rate in enumerate(rates) if phases[at % period] > middle)
            if slow < SLOWER * fast:
                return period, slow / fast
    return None


def unsteadiness(rates: Sequence[float]) -> tuple[str, str] | None:
    """Return the symptom and a description, if the speeds cycle or decay."""
    if found := cycle(rates):
        return "speed-cycles", f"in every {found[0]} runs, some fall to {found[1]:.0%} of the others' speed"
    if share := decay(rates):
        return "speed-decays", f"over {len(rates)} runs the speed falls to {share:.0%}, and stays there"
    return None
