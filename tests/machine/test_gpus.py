"""Listing, choosing and locking GPUs, through the real pynvml and a scripted driver."""

import os
import subprocess
import sys
import threading

import pynvml
import pytest

from tests import scripted_gpus
from tests.scripted_gpus import GB10, RTX_3090, RTX_5090, uuid_of
from tqconf.machine.gpus import choose_gpus, gpus_with_room, lock_gpu, memory_by_process, visible_gpus
from tqconf.outcomes.errors import HarnessError

MACHINE = [RTX_3090, RTX_5090._replace(free_mib=1024), GB10, RTX_3090._replace(free_mib=5000)]


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    scripted_gpus.install(monkeypatch, MACHINE, CUDA_DEVICE_ORDER="PCI_BUS_ID")


@pytest.mark.parametrize(("option", "arch", "index"), [("auto", None, 0), ("auto", 120, 1), ("cuda:2", None, 2)])
def test_picks_the_gpu_that_fits(option, arch, index):
    assert choose_gpus(option, arch)[0].uuid == uuid_of(index)


@pytest.mark.parametrize(
    ("variables", "indexes"),
    [
        ({}, [2, 1, 0, 3]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, [0, 2]),
        ({"CUDA_VISIBLE_DEVICES": "2,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [2, 0]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a3, GPU-a1"}, [3, 1]),
        ({"CUDA_VISIBLE_DEVICES": "1,-1,0"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a"}, []),
    ],
)
def test_numbers_mean_what_they_mean_to_cuda(monkeypatch, variables, indexes):
    scripted_gpus.install(monkeypatch, MACHINE, **variables)

    assert [gpu.uuid for gpu in visible_gpus()] == [uuid_of(index) for index in indexes]


def test_process_that_is_given_a_gpu_sees_that_one(monkeypatch):
    scripted_gpus.install(monkeypatch, MACHINE)

    for gpu in visible_gpus():
        assert gpu.environment()["CUDA_VISIBLE_DEVICES"].isdigit(), "vLLM before 0.24.0 calls int() on it"
        assert [seen.uuid for seen in visible_gpus(gpu.environment())] == [gpu.uuid]


@pytest.mark.parametrize(
    ("statuses", "cause"),
    [
        ({"nvml_status": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "driver mismatch: .* Reboot"),
        ({"nvml_status": pynvml.NVML_ERROR_GPU_IS_LOST}, "GPU is lost"),
        ({"cuda_status": 803}, "CUDA does not start: driver mismatch"),
    ],
)
def test_broken_driver_is_not_taken_for_no_gpu(monkeypatch, statuses, cause):
    scripted_gpus.install(monkeypatch, MACHINE, **statuses)

    with pytest.raises(HarnessError, match=cause):
        choose_gpus("auto", None)
    assert choose_gpus("cpu", 120) == []


def test_machine_without_a_driver_has_no_gpu(monkeypatch):
    scripted_gpus.install(monkeypatch, [], nvml_status=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    assert (visible_gpus(), memory_by_process()) == ([], {})


def test_another_jobs_gpu_is_not_counted(monkeypatch):
    scripted_gpus.install(monkeypatch, [RTX_3090._replace(status=pynvml.NVML_ERROR_NO_PERMISSION), RTX_3090])

    assert [(gpu.index, gpu.uuid) for gpu in visible_gpus()] == [(0, uuid_of(1))]


def test_memory_of_a_process_is_added_up_over_its_gpus():
    assert memory_by_process() == {7: sum(gpu.total_mib - gpu.free_mib for gpu in MACHINE) * 2**20}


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


def test_timing_waits_until_it_has_its_gpu_alone():
    (gpu, other), events = choose_gpus("auto", 86), []

    def time_it():
        with lock_gpu(gpu, None, exclusive=True):
            events.append("timed")

    with lock_gpu(gpu, exclusive=False), lock_gpu(gpu, exclusive=False), lock_gpu(other, exclusive=True):
        (timer := threading.Thread(target=time_it)).start()
        timer.join(0.2)
        events.append("left")
    timer.join()
    assert events == ["left", "timed"]


def test_run_with_another_temporary_folder_shares_the_lock(tmp_path):
    """A container has a /tmp of its own, but with `--ipc host` it has the host's /dev/shm."""
    program = "from tqconf.machine.gpus import *; print(path := visible_gpus()[0].lock_file()); path.unlink()"

    found = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)})

    assert found.decode().strip() == f"/dev/shm/tqconf-{uuid_of(0)}.lock"
