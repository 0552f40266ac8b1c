"""How many of the built-in servers, and of a real model's, are up at once on several machines."""

import os
from dataclasses import replace

import pytest

from tests import scripted_gpus
from tests.support import load_recipe
from tqconf.e2e.built_in import ballast_server, ballast_width, built_in_servers
from tqconf.machine import host_memory
from tqconf.machine.gpus import GIB, Gpu, all_gpus
from tqconf.servers.booting import TimeLimits
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.llama import LlamaServer
from tqconf.servers.launcher import Launcher
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.pool import ServerPool
from tqconf.servers.server_spec import ServerSpec

TESTED = [server for server in built_in_servers(real=True) if not server.slow]
GATE = [spec for server in TESTED for spec in (server, server.control)]
H100 = Gpu(0, "GPU-0", "H100", 90, "580", 80 * GIB, 79 * GIB, unified=False)
SHARED = replace(H100, free_bytes=24 * GIB)
SPARK = Gpu(0, "GPU-0", "GB10", 121, "580", 120 * GIB, 40 * GIB, unified=True)


@pytest.fixture
def plan(monkeypatch, tmp_path):
    def plan(gpu, host_gib, other_processes=0, wanted=GATE):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
        monkeypatch.setattr(Gpu, "free_now", lambda gpu: gpu.free_bytes)
        monkeypatch.setattr(host_memory, "available_bytes", lambda: int(host_gib * GIB))
        lines = []
        pool = ServerPool(
            Launcher(gpu), MemoryBudget.now(gpu, other_processes), wanted, tmp_path, TimeLimits(1), lines.append
        )
        return pool.capacity, "\n".join(lines)

    return plan


@pytest.mark.parametrize("host_gib", [64, 120])
def test_large_machine_boots_the_whole_gate_side_by_side(plan, host_gib):
    assert plan(H100, host_gib) == (8, "")


@pytest.mark.parametrize(
    ("gpu", "host_gib", "other_processes", "capacity", "scarce"),
    [
        (SHARED, 120, 0, 5, "the GPU's memory, and 24.0 GiB are left"),
        (SHARED, 30, 5, 3, "the GPU's memory, and 14.0 GiB are left beside 5 other processes"),
        (H100, 30, 0, 7, "the cgroup's memory, and 30.0 GiB are left"),
        (H100, 30, 5, 5, "the cgroup's memory, and 20.0 GiB are left"),
        (replace(H100, free_bytes=8 * GIB), 120, 0, 1, "the GPU's memory"),
        (SPARK, 40, 0, 4, "GiB of unified memory, and 36.0 GiB are left"),
        (SPARK, 9, 0, 2, "the cgroup's memory"),
    ],
)
def test_scarcest_memory_sets_the_number_of_servers(plan, gpu, host_gib, other_processes, capacity, scarce):
    found, said = plan(gpu, host_gib, other_processes)

    assert found == capacity
    assert f"room for {capacity} of 8 servers" in said
    assert scarce in said


@pytest.mark.parametrize(("gpu", "host_gib"), [(replace(H100, free_bytes=3 * GIB), 120), (H100, 3)])
def test_what_cannot_fit_is_named(plan, gpu, host_gib):
    assert plan(gpu, host_gib)[1].count("no room for a server") == 8


def test_real_model_that_asks_for_more_of_the_gpu_than_is_free_gets_a_warning(plan):
    spec = ServerSpec.of(load_recipe("sm120-qwen3.6-27b-k8v4-mtp"))

    capacity, said = plan(SHARED, 120, wanted=[spec, spec.control])

    assert capacity == 1
    assert "it takes 0.97 of H100, of which only 24.0 GiB are free" in said


@pytest.mark.parametrize(("host_gib", "capacity"), [(32, 2), (12, 1)])
def test_real_model_on_a_cpu_is_held_twice_only_if_it_fits_twice(plan, tmp_path, host_gib, capacity):
    with (tmp_path / "model.gguf").open("w") as model:
        model.truncate(8 * GIB)
    spec = ServerSpec.of(Recipe("real", LlamaServer(), model.name).with_flags("-ctk", "q4_0"))

    assert plan(None, host_gib, wanted=[spec, spec.control])[0] == capacity


def test_server_on_two_gpus_has_the_room_of_the_fuller_one(monkeypatch):
    scripted_gpus.install(monkeypatch, [scripted_gpus.RTX_3090, scripted_gpus.RTX_3090._replace(free_mib=6000)])
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 64 * GIB)
    recipe = TESTED[0].recipe.with_flags("--tensor-parallel-size=2")

    assert MemoryBudget.now(all_gpus()[0], recipes=[recipe]).capacity(recipe) == 1


def test_large_server_later_in_the_run_does_not_keep_small_ones_from_their_controls(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    large = ballast_server(ballast_width(replace(H100, total_bytes=24 * GIB)))
    wanted = [*GATE, large, large.control]

    pool = ServerPool(
        Launcher(SHARED), MemoryBudget(SHARED, 24 * GIB, 64 * GIB), wanted, tmp_path, TimeLimits(1), print
    )

    assert [pool.fits_with_control(server) for server in (*TESTED, large)] == [True] * len(TESTED) + [False]
