"""Many turns on one server."""

import random

import pytest

from tqconf.catalog import requirement
from tqconf.checks.limits import assert_at_most, note, note_series
from tqconf.checks.steadiness import decay
from tqconf.outcomes import Violation
from tqconf.serving.served import Served
from tqconf.serving.timing import Workload, checked_run, decode_rate

ROUNDS, TURNS = 40, 4
MOST_GROWTH_MIB = 200  # over the second half, once kernels are compiled and pools are full


@requirement("E2E-18")
@pytest.mark.slow
@pytest.mark.throughput
@pytest.mark.needs("server")
@pytest.mark.needs("consent")
@pytest.mark.needs("timing")
def test_output_speed_and_memory_hold(served: Served, seed: int) -> None:
    """Each round has turns of random length and company, then the same request as every other round."""
    generator, (shortest, count) = random.Random(seed), Workload("shallow", 1).sizes(served.context)
    longest, rates, memory = max(min(served.context // 2, 4000) - count, shortest), [], []
    for round in range(ROUNDS):
        for turn in range(TURNS):
            seeds = [(seed, round, turn, request) for request in range(generator.randint(1, 2))]
            checked_run(served, generator.randint(shortest, longest), count, seeds)
        rates.append(decode_rate(checked_run(served, shortest, count, [seed])))
        memory.append(served.servers.memory(served.setup))

    note_series("tested", rates)
    if share := decay(rates):
        raise Violation("speed-decays", f"over {ROUNDS * TURNS} turns the speed falls to {share:.0%}, and stays there")
    if (last := memory[-1]) and (middle := memory[ROUNDS // 2]):
        assert_at_most("MiB of growth in the second half", (last - middle) / 2**20, MOST_GROWTH_MIB, "memory-grows")
    else:
        note("memory", "not seen, since the suite did not start this server")
