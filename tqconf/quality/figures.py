"""From two servers' log-probabilities to the figures of quality: KL divergence, equal top tokens and perplexity.

On text that the control itself would write, another server's perplexity is exp(KL) times the control's. That is the
loss which is reported. Taken from a text's own tokens alone, it would need some 30 times as many steps to be as sure.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance

import numpy as np

from tqconf.e2e.logits import TOP
from tqconf.quality.reading import Odds

# Neighbouring steps are alike, so the standard error is taken from the means of this many runs of steps.
RUNS = 20
ERRORS = 3.6  # by Student's t for 20 runs, the truth lies beyond each end of an interval once in 1,000 times
LEAST_SHARE = 1e-6  # of the probability that is left for the tokens which are not listed


def _term(p: float, q: float) -> float:
    """Return one token's part of a KL divergence, in the form that is never negative."""
    return math.exp(p) * (p - q - 1) + math.exp(q)


def _rest(odds: Odds, listed: set[int]) -> float:
    return math.log(max(1 - sum(math.exp(odds[token]) for token in listed), LEAST_SHARE))


def divergence(control: Odds, tested: Odds) -> float:
    """Estimate the KL divergence in nats, from the likeliest tokens alone.

    The tokens that both list count exactly, and all others count as one token. That misses the differences among
    those others, which are a third of the whole on prose. Errors of variance v in logits give a divergence of v / 2,
    and v is taken from the upper half of each list, whose tokens are seldom missing from the other one.
    """
    both = control.keys() & tested.keys()
    rest = _rest(control, both)
    listed = sum(_term(control[token], tested[token]) for token in both) + _term(rest, _rest(tested, both))
    leading = {token for odds in (control, tested) for token in sorted(odds, key=odds.__getitem__)[-TOP // 2 :]}
    least, least_tested = min(control.values()), min(tested.values())
    errors = [control.get(token, least) - tested.get(token, least_tested) for token in leading]
    return max(listed + math.exp(rest) * variance(errors) / 2, 0)


def _same_top(control: Odds, tested: Odds) -> bool:
    """Logits in bfloat16 often tie, and then any of the tied tokens will do."""
    return tested.get(max(control, key=control.__getitem__)) == max(tested.values())


def as_loss(nats: float) -> str:
    """Write a divergence as the loss in perplexity that it means."""
    return f"{math.expm1(nats):+.1%}" if nats < math.log(11) else "over +1,000%"


@dataclass(frozen=True)
class Figures:
    """How far some steps of a server are from the control's."""

    steps: int
    kl: float  # the mean divergence, in nats
    kl_low: float  # the ends of its interval
    kl_high: float
    same_top: float  # the share of the steps at which both find the same token likeliest

    @classmethod
    def of(cls, pairs: Sequence[tuple[Odds, Odds]]) -> "Figures":
        """Take the control's odds and the server's at each of at least `RUNS` steps, in the order of the text."""
        values = [divergence(*pair) for pair in pairs]
        mean = fmean(values)
        error = stdev(float(run.mean()) for run in np.array_split(values, RUNS)) / math.sqrt(RUNS)
        factor = math.exp(ERRORS * error / mean) if mean else 1  # a few steps are far above the rest, so not plus/minus
        return cls(len(values), mean, mean / factor, mean * factor, fmean(_same_top(*pair) for pair in pairs))

    @property
    def perplexity_loss(self) -> float:
        """The rise in perplexity over the control's: 0.1 is 10%."""
        return math.expm1(min(self.kl, 100))

    @property
    def loss_in_words(self) -> str:
        return f"{as_loss(self.kl)} ({as_loss(self.kl_low)} to {as_loss(self.kl_high)})"

    def __str__(self) -> str:
        return f"KL {self.kl:.2g}, same top token {self.same_top:.0%}"
