"""Many turns on one server."""

import random

import pytest

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.outcomes.measurements import assert_at_most, note_series
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.needs import Need
from tqconf.speed.steadiness import decay
from tqconf.speed.timing import Decoding, checked_run, decode_rate

ROUNDS, TURNS = 40, 4
MOST_GROWTH_MIB = 200  # over the second half, once kernels are compiled and pools are full


@requirement("E2E-18")
@pytest.mark.slow
@pytest.mark.throughput
@needs(Need.HTTP_SERVER, Need.MAY_CRASH, Need.TIMING)
def test_output_speed_and_memory_hold(served: ServerUnderTest, seed: int) -> None:
    """Each round has turns of random length and company, then the same request as every other round."""
    generator = random.Random(seed)
    shortest, count = Decoding("shallow", 1).sizes(served.context_length())
    longest = max(min(served.context_length() // 2, 4000) - count, shortest)
    rates, memory = [], []
    for round in range(ROUNDS):
        for turn in range(TURNS):
            seeds = [(seed, round, turn, request) for request in range(generator.randint(1, 2))]
            checked_run(served, generator.randint(shortest, longest), count, seeds)
        rates.append(decode_rate(checked_run(served, shortest, count, [seed])))
        memory.append(served.source.memory(served.spec))

    note_series("tested", rates)
    if share := decay(rates):
        raise Violation("speed-decays", f"over {ROUNDS * TURNS} turns the speed falls to {share:.0%}, and stays there")
    if (last := memory[-1]) and (middle := memory[ROUNDS // 2]):
        assert_at_most("MiB of growth in the second half", (last - middle) / 2**20, MOST_GROWTH_MIB, "memory-grows")
    else:
        raise Inconclusive("output and speed hold, but the server's memory cannot be seen: start it with --tq-recipe")
