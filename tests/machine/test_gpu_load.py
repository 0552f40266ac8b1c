"""Another process's load on a GPU, and what it does to the verdict on a kernel's speed."""

import random
from contextlib import suppress
from functools import partial

import pytest

from tests import scripted_gpus
from tests.shared_gpu import NVML_LAG, SharedGpu
from tqconf.attention.checks import speed
from tqconf.attention.checks.speed import TimedPath, assert_paths_fast_enough
from tqconf.machine import gpu_load
from tqconf.machine.gpus import visible_gpus
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.outcomes.measurements import take_notes
from tqconf.spec.floors import Floors

FLOORS = Floors.of(None, 90)


@pytest.fixture(autouse=True)
def matmul_rate(monkeypatch):
    monkeypatch.setitem(speed.RATES, "matmul", lambda device: 1.0)


def judge_prefill(gpu, times_its_floor, baseline=()):
    work = times_its_floor * FLOORS.ratio("prefill_over_matmul")
    assert_paths_fast_enough([TimedPath("prefill", gpu.work, 90, "matmul", work)], "k8v4", FLOORS, gpu, dict(baseline))


def test_only_a_gpu_that_stays_busy_is_unfit_for_timing(monkeypatch):
    loads = [scripted_gpus.RTX_3090._replace(busy_percent=percent) for percent in (0, 4, -1, 97)]
    scripted_gpus.install(monkeypatch, loads)
    *fit, busy = visible_gpus()

    for gpu in fit:
        gpu_load.require_idle(gpu, within_seconds=0)
    with pytest.raises(Inconclusive, match="another process keeps NVIDIA GeForce RTX 3090 97% busy"):
        gpu_load.require_idle(busy, within_seconds=0)


def test_load_in_bursts_never_fails_a_healthy_kernel(monkeypatch):
    drawn = random.Random(0)

    for _ in range(300):
        gpu = SharedGpu(monkeypatch, on=drawn.uniform(1, 20), off=drawn.uniform(0, 20), start=drawn.uniform(0, 40))
        with suppress(Inconclusive):
            judge_prefill(gpu, times_its_floor=2)
            assert take_notes().speeds["prefill tokens/s"] == 90


def test_slow_kernel_fails_on_an_idle_gpu(monkeypatch):
    with pytest.raises(Violation, match="prefill's share of the matmul rate"):
        judge_prefill(SharedGpu(monkeypatch, on=0, off=1), times_its_floor=0.9)


def test_slow_kernel_fails_though_nvml_shows_its_own_short_timing_late(monkeypatch):
    gpu = SharedGpu(monkeypatch, on=0, off=1)
    monkeypatch.setattr(gpu, "work", partial(gpu.work, seconds=0.1))

    with pytest.raises(Violation):
        judge_prefill(gpu, times_its_floor=0.9)


def test_load_that_nvml_does_not_show_never_fails_a_healthy_kernel(monkeypatch):
    with pytest.raises(Inconclusive, match="another process takes 15% of the time of shared"):
        judge_prefill(SharedGpu(monkeypatch, on=1, off=0, percent=0, switching=15), times_its_floor=1.1)


def test_light_load_that_nvml_shows_is_found_without_the_probe(monkeypatch):
    gpu = SharedGpu(monkeypatch, on=1, off=0, percent=6)
    monkeypatch.setattr(gpu_load, "probe", lambda gpu: 0)

    with pytest.raises(Inconclusive, match="another process takes 6% of the time"):
        judge_prefill(gpu, times_its_floor=1.05)


def test_speed_that_a_burst_put_below_the_baseline_is_taken_again(monkeypatch):
    judge_prefill(SharedGpu(monkeypatch, on=1, off=100), times_its_floor=10, baseline={"prefill tokens/s": 90})

    assert take_notes().speeds["prefill tokens/s"] == 90


def test_pass_on_an_idle_gpu_waits_only_for_nvml(monkeypatch):
    gpu = SharedGpu(monkeypatch, on=0, off=1)

    judge_prefill(gpu, times_its_floor=2)

    assert gpu.now <= 0.5 + NVML_LAG + gpu_load.POLL_SECONDS
