"""Another process's load on a GPU, and what it does to the verdict on a server's speed."""

import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace

import pytest

from tests.shared_gpu import NVML_LAG, SharedGpu
from tqconf.machine.gpu_load import POLL_SECONDS
from tqconf.outcomes.errors import Inconclusive
from tqconf.spec.floors import SLOWER_WITH_BALLAST
from tqconf.speed.timing import TimedRun, Timing
from tqconf.speed.verdict import Floor, time_until_decided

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
        spec=SimpleNamespace(is_control=False),
        settings=SimpleNamespace(gpus=1, context=100),
        context_length=lambda: 100,
        connect=lambda: None,
        find_control=lambda: None,
    )
    timing = Timing(served, SteadyWorkload(gpu, rate), 0, gpu)
    timing.add_series()
    return bool(time_until_decided(timing, [CALIBRATED]))


@pytest.mark.parametrize(("percent", "switching"), [(100, 0), (8, 12), (0, 15)])
@pytest.mark.parametrize("together", [True, False])
def test_load_in_bursts_never_fails_a_healthy_server(monkeypatch, together, percent, switching):
    drawn = random.Random(0)

    for _ in range(3000):
        on, off, start = drawn.uniform(0.1, 10), drawn.uniform(0, 10), drawn.uniform(0, 20)
        gpu = SharedGpu(monkeypatch, on, off, start, percent, switching)
        with suppress(Inconclusive):
            assert not fails(gpu, 100, together)


@pytest.mark.parametrize(("percent", "switching"), [(6, 0), (8, 12), (0, 15)])
def test_light_load_beside_a_missed_floor_is_named(monkeypatch, percent, switching):
    with pytest.raises(Inconclusive, match=f"another process takes {percent or switching}% of the time"):
        fails(SharedGpu(monkeypatch, on=1, off=0, percent=percent, switching=switching), 100)


def test_no_steady_load_fails_a_healthy_server(monkeypatch):
    for percent, switching in product(range(12), range(20)):
        with suppress(Inconclusive):
            assert not fails(SharedGpu(monkeypatch, on=1, off=0, percent=percent, switching=switching), 100)


def test_light_load_does_not_stop_a_pass(monkeypatch):
    assert not fails(SharedGpu(monkeypatch, on=1, off=0, percent=8, switching=12), 200)


@pytest.mark.parametrize("percent", [0, 1])
def test_server_that_lost_a_tenth_fails_beside_a_harmless_load(monkeypatch, percent):
    assert fails(SharedGpu(monkeypatch, on=1, off=0, percent=percent), 90)


def test_pass_on_an_idle_gpu_waits_only_for_nvml(monkeypatch):
    gpu = SharedGpu(monkeypatch, on=0, off=1)

    assert not fails(gpu, 100)
    assert gpu.now <= 12 * 0.5 + NVML_LAG + POLL_SECONDS
