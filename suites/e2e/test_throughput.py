"""Decode speed against an unquantized control on the same card, in the same run."""

import time
from statistics import median

import pytest

from tqconf.catalog import floor, requirement
from tqconf.checks.copying import assert_copied
from tqconf.checks.limits import assert_at_least, note
from tqconf.serving.canary import copy_task
from tqconf.serving.settings import ServerSettings
from tqconf.subjects.api import Servers

CONTEXT, TOKENS = 8000, 512
WARM_UPS, RUNS = 2, 7


def seconds(servers: Servers, settings: ServerSettings, count: int, seed: int) -> float:
    """A run counts only if its output is right."""
    task, server = copy_task(CONTEXT, count, seed), servers.get(settings)
    start = time.perf_counter()
    tokens = server.complete(task.prompt, count)
    elapsed = time.perf_counter() - start
    assert_copied(servers, settings, task, tokens)
    return elapsed


@requirement("E2E-4")
@pytest.mark.gpu
@pytest.mark.throughput
@pytest.mark.needs("server")
@pytest.mark.parametrize("preset", ["4bit_nc"])
def test_decode_speed_over_control(servers: Servers, seed: int, preset: str) -> None:
    """The two servers take turns, so that drift hits both. No prompt repeats, so no prefix is cached."""
    tested = ServerSettings(preset)
    rates: dict[ServerSettings, list[float]] = {tested: [], tested.control: []}
    for run in range(WARM_UPS + RUNS):
        for settings, found in rates.items():
            prefill = seconds(servers, settings, 1, seed + 2 * run + 1)
            found.append(TOKENS / (seconds(servers, settings, 1 + TOKENS, seed + 2 * run + 2) - prefill))

    speed, control = (median(found[WARM_UPS:]) for found in rates.values())
    note("tokens/s", f"{speed:.0f}, against {control:.0f} unquantized")
    assert_at_least("decode speed over the control's", speed / control, floor("decode_speed_over_control"), "too-slow")
