"""Compare a server's reading of a text with its control's, and hold the loss to a limit."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from tqconf.e2e.control_record import UpcomingCase
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.quality.figures import RUNS, Figures
from tqconf.quality.passages import LONGEST_CONTEXT
from tqconf.quality.reading import Reading, Stop, read
from tqconf.spec.needs import Need

# On a model of 135M, which suffers most, 4 bits give 0.15 nats, 3 bits 0.22 and 2 bits 0.75.
MOST_OF_A_CACHE_TYPE = 0.5
FEWEST_STEPS = 5 * RUNS
HARMLESS_CONTEXT = 1024  # longer prompts can crash a faulty server
UNCACHED_CONTEXT = 4096  # without a prefix cache, each request computes its whole prompt
MEANING = (
    "KL is how far the odds of the next token are from those with an unquantized cache, and 0 is no change. "
    "The top token is the one that greedy decoding picks. Perplexity is how much less well the server predicts "
    "what it would have written unquantized."
)
_ITS_COST = "This is what the cache type costs on this model, not a bug"
_MORE_THAN_ITS_COST = (
    "That is more than a cache of 3 or 4 bits usually costs, so either this model does not bear the type, or the "
    "build has a fault. If the same recipe passes with --tq-canary, suspect the model"
)


@dataclass(frozen=True)
class Phases:
    decode: Figures
    prefill: Figures  # vLLM reads no cache for a prompt's first chunk, so these may be far better

    @classmethod
    def of(cls, pairs: list[tuple[Stop, Stop]]) -> "Phases":
        decode = Figures.of([(control.decode, tested.decode) for control, tested in pairs])
        return cls(decode, Figures.of([(control.prefill, tested.prefill) for control, tested in pairs]))

    def named(self, where: str = "") -> dict[str, Figures]:
        return {f"at decode steps{where}": self.decode, f"in prefill{where}": self.prefill}


@dataclass(frozen=True)
class Quality:
    whole: Phases
    by_depth: dict[int, Phases]  # by the tokens before a passage

    def facts(self, limit: float) -> dict[str, str]:
        """Return the lines that every report shows."""
        decode = self.whole.decode
        facts = {
            "quality": f"KL divergence {decode.kl:.2g} nats, same top token at {decode.same_top:.1%} of "
            f"{decode.steps} decode steps; perplexity {decode.loss_in_words}, limit {limit:+.1%}"
        }
        for depth, phases in self.by_depth.items():
            facts[f"quality after {depth:,} tokens"] = f"decode {phases.decode}; prefill {phases.prefill}"
        return facts | {"quality in words": MEANING}

    def assert_within(self, limit: float) -> None:
        """Fail if the loss in perplexity is surely above the limit: in decode or prefill, at any depth or in all.

        A pass needs it to be surely below in all, and not seen above at any depth. Anything else is Inconclusive.
        """
        most = math.log1p(limit)
        whole = self.whole.named()
        parts = dict(whole)
        for depth, phases in self.by_depth.items():
            parts |= phases.named(f" after {depth:,} tokens")

        def told(where: str) -> str:
            return f"perplexity is {parts[where].loss_in_words} {where} ({parts[where]})"

        for where, figures in parts.items():
            if figures.kl_low > most:
                is_usual = all(one.kl <= MOST_OF_A_CACHE_TYPE for one in parts.values())
                symptom, cause = (
                    ("quality-loss", _ITS_COST) if is_usual else ("probabilities-differ", _MORE_THAN_ITS_COST)
                )
                raise Violation(symptom, f"{told(where)}, limit {limit:+.1%}. {cause}", figures.perplexity_loss, limit)
        for where, figures in parts.items():
            if (figures.kl_high if where in whole else figures.kl) > most:
                raise Inconclusive(
                    f"{told(where)}, which is too close to the limit of {limit:+.1%} to decide. "
                    "A text of 5,000 words, given with --tq-text, halves the noise"
                )


def compare(control: Reading, tested: Reading) -> Quality:
    by_depth: dict[int, list[tuple[Stop, Stop]]] = defaultdict(list)
    for (passage, stops), (same, expected) in zip(tested, control, strict=False):
        if passage != same:
            raise Inconclusive("the server and its control cut the text into different tokens: is it the same model?")
        by_depth[passage.depth] += [(expected[at], stop) for at, stop in stops.items() if at in expected]
    pairs = [pair for some in by_depth.values() for pair in some]
    if len(pairs) < FEWEST_STEPS:
        raise Inconclusive(f"log-probabilities could be compared at only {len(pairs)} decode steps")
    return Quality(Phases.of(pairs), {depth: Phases.of(some) for depth, some in by_depth.items() if len(some) >= RUNS})


def _usable_context(server: ServerUnderTest) -> int:
    limits = [LONGEST_CONTEXT, server.context_length()]
    if Need.MAY_CRASH not in server.spec.meets:
        limits.append(HARMLESS_CONTEXT)
    if not (server.settings.caches_prefixes and server.source.info(server.spec).caches_prefixes):
        limits.append(UNCACHED_CONTEXT)
    return min(limits)


def shared_context(*servers: ServerUnderTest) -> int:
    """Return the context within which all of these servers can read."""
    return min(map(_usable_context, servers))


def record_reading(case: UpcomingCase) -> None:
    read(case.control, case.text, shared_context(case.served, case.control))


@cache
def quality_of(served: ServerUnderTest, text: str) -> Quality:
    """Measure a case's server. It reads first, while it is up, and again only if its control's context is shorter."""
    tested = read(served, text, shared_context(served))
    control = served.require_control()
    context = shared_context(served, control)
    expected = read(control, text, context)
    return compare(expected, tested if context == shared_context(served) else read(served, text, context))
