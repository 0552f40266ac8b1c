"""Another process's load on a GPU, and what it does to the verdict on a server's speed."""

import random
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tests.shared_gpu import SharedGpu
from tqconf.core.errors import Inconclusive
from tqconf.e2e.speed_verdict import Floor, time_until_decided
from tqconf.e2e.timing import TimedRun, Timing
from tqconf.spec.floors import SLOWER_WITH_BALLAST

CALIBRATED = Floor("tokens/s", SLOWER_WITH_BALLAST * 100, Timing.speeds)


@dataclass(frozen=True)
class SteadyWorkload:
    gpu: SharedGpu
    rate: float
    concurrency: int = 1
    runs: int = 10

    def run(self, served, context, seeds):
        return TimedRun(self.rate / self.gpu.work(), 0, 0)


def fails(gpu, rate, together=True):
    served = SimpleNamespace(
        source=SimpleNamespace(fits_with_control=lambda spec: together, wait_for_boots=lambda: None),
        spec=None,
        settings=SimpleNamespace(gpus=1, context=100),
        context_length=lambda: 100,
        connect=lambda: None,
        boot_control=lambda: None,
    )
    timing = Timing(served, SteadyWorkload(gpu, rate), 0, gpu)
    timing.add_series()
    return bool(time_until_decided(timing, [CALIBRATED]))


@pytest.mark.parametrize("together", [True, False])
def test_load_in_bursts_never_fails_a_healthy_server(monkeypatch, together):
    drawn = random.Random(0)

    for _ in range(3000):
        gpu = SharedGpu(monkeypatch, on=drawn.uniform(0.1, 10), off=drawn.uniform(0, 10), start=drawn.uniform(0, 20))
        with suppress(Inconclusive):
            assert not fails(gpu, 100, together)


@pytest.mark.parametrize("percent", [6, 10])
def test_light_load_that_explains_a_missed_floor_is_named(monkeypatch, percent):
    with pytest.raises(Inconclusive, match=f"another process keeps the GPU {percent}% busy"):
        fails(SharedGpu(monkeypatch, on=1, off=0, percent=percent), 100)


@pytest.mark.parametrize("percent", [0, 4, 10])
def test_server_that_lost_a_tenth_fails_even_beside_a_desktop(monkeypatch, percent):
    assert fails(SharedGpu(monkeypatch, on=1, off=0, percent=percent), 90)


def test_pass_on_an_idle_gpu_waits_for_nothing(monkeypatch):
    gpu = SharedGpu(monkeypatch, on=0, off=1)

    assert not fails(gpu, 100)
    assert gpu.now == 12 * 0.5
