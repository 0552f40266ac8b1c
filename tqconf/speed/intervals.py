"""Where the median of a series of measurements lies, with no assumption about their distribution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

MISS = 0.001  # the chance that the true median lies below an interval, and that it lies above


@dataclass(frozen=True)
class Interval:
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval":
        """Return the interval of a sign test: for 20 values, from the third lowest to the third highest.

        Each value falls below the true median as a coin falls heads. Fewer than 10 values bound nothing.
        """
        count = len(values)
        chances_of_at_most = accumulate(math.comb(count, below) / 2**count for below in range(count))
        rank = sum(chance <= MISS for chance in chances_of_at_most)
        ordered = [-math.inf, *sorted(values), math.inf]
        return cls(ordered[rank], median(values), ordered[-1 - rank])

    def __str__(self) -> str:
        return f"{self.median:.4g} ({self.low:.4g} to {self.high:.4g})"
