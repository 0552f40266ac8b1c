"""Choosing a GPU, from listings as nvidia-smi prints them."""

import tempfile
import threading

import pytest

from tqconf.core.errors import HarnessError
from tqconf.core.gpus import choose_gpus, gpus_with_room, lock_gpu

LISTING = """\
0, GPU-aaaa, NVIDIA GeForce RTX 3090, 8.6, 580.65, 24576, 24000
1, GPU-bbbb, NVIDIA GeForce RTX 5090, 12.0, 580.65, 32607, 1024
2, GPU-cccc, NVIDIA GB10, 12.1, 580.65, [N/A], [N/A]
3, GPU-dddd, NVIDIA GeForce RTX 3090, 8.6, 580.65, 24576, 5000
"""


@pytest.fixture(autouse=True)
def four_gpus(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\nprintf '%s' '{LISTING}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("option", "arch", "index"), [("auto", None, 0), ("auto", 120, 1), ("cuda:2", None, 2)])
def test_picks_the_gpu_that_fits(option, arch, index):
    assert choose_gpus(option, arch)[0].index == index


@pytest.mark.parametrize("visible", ["1,0", "GPU-bb, GPU-aa"])
def test_numbers_follow_cuda_visible_devices(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert choose_gpus("cuda:0", None)[0].environment()["CUDA_VISIBLE_DEVICES"] == "1"


@pytest.mark.parametrize(
    ("option", "arch", "cause"),
    [("auto", 89, "needs an sm_89 GPU.*RTX 3090"), ("cuda:0", 120, "at cuda:0"), ("cuda:7", None, "no cuda:7")],
)
def test_another_gpu_is_no_substitute(option, arch, cause):
    with pytest.raises(HarnessError, match=cause):
        choose_gpus(option, arch)[0]


def test_unified_memory_is_the_hosts():
    gpu = choose_gpus("auto", 121)[0]

    assert gpu.unified
    assert 0 < gpu.free_bytes <= gpu.total_bytes


def test_busy_gpu_is_left_alone():
    with pytest.raises(HarnessError, match=r"1\.0 GiB free and this needs 4\.0 GiB"):
        gpus_with_room(choose_gpus("auto", 120), processes=2)


@pytest.mark.parametrize(("processes", "indexes"), [(1, [0]), (4, [0, 3]), (6, [0])])
def test_processes_spread_over_like_gpus_that_have_room(processes, indexes):
    gpus = gpus_with_room(choose_gpus("auto", 86), processes)

    assert [gpu.index for gpu in gpus] == indexes


def test_timing_waits_until_it_has_its_gpu_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (gpu, other), events = choose_gpus("auto", 86), []

    def time_it():
        with lock_gpu(gpu, exclusive=True):
            events.append("timed")

    with lock_gpu(gpu, exclusive=False), lock_gpu(gpu, exclusive=False), lock_gpu(other, exclusive=True):
        (timer := threading.Thread(target=time_it)).start()
        timer.join(0.2)
        events.append("left")
    timer.join()
    assert events == ["left", "timed"]
