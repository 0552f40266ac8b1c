"""List the machine's GPUs with nvidia-smi, which makes no CUDA context, and choose among them."""

import csv
import fcntl
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tqconf.core.errors import BadInput, HarnessError

GIB = 2**30
BYTES_PER_PROCESS = 2 * GIB  # a CUDA context and the largest ordinary case
LARGE_STEP_BYTES = 12 * GIB  # for a step at a real model's sizes: the subject's memory and the oracle's


@dataclass(frozen=True)
class Gpu:
    index: int  # as nvidia-smi counts
    uuid: str
    name: str
    arch: int  # 120 for sm_120
    driver: str
    total_bytes: int
    free_bytes: int
    unified: bool  # it shares the host's memory, as GB10 does

    def environment(self) -> dict[str, str]:
        """Return the variables that make this the only GPU which a process sees."""
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(self.index)}

    def free_now(self) -> int:
        return next((gpu.free_bytes for gpu in _all_gpus() if gpu.uuid == self.uuid), 0)

    def require_free(self, needed: int) -> None:
        if (free := self.free_now()) < needed:
            raise HarnessError(f"{self.name} has {free / GIB:.1f} GiB free and this needs {needed / GIB:.1f} GiB")


@contextmanager
def lock_gpu(gpu: Gpu | None, *, exclusive: bool) -> Iterator[None]:
    """Hold the GPU's lock, which all runs on this machine share. Timing takes it exclusively."""
    if gpu is None:
        yield
        return
    path = Path(tempfile.gettempdir(), f"tqconf-{gpu.uuid}.lock")
    flags = os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT  # the file may be another user's
    with open(os.open(path, flags, 0o666)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def _query(option: str) -> list[list[str]]:
    command = ["nvidia-smi", option, "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for row in csv.reader(listing.splitlines(), skipinitialspace=True) if row and row[0].isdigit()]


def _parse(row: list[str]) -> Gpu:
    index, uuid, name, capability, driver, total_mib, free_mib = row
    unified = not total_mib.isdigit()
    total_bytes = psutil.virtual_memory().total if unified else int(total_mib) * 2**20
    free_bytes = psutil.virtual_memory().available if unified else int(free_mib) * 2**20
    return Gpu(int(index), uuid, name, int(capability.replace(".", "")), driver, total_bytes, free_bytes, unified)


def _all_gpus() -> list[Gpu]:
    rows = _query("--query-gpu=index,uuid,name,compute_cap,driver_version,memory.total,memory.free")
    try:
        return [_parse(row) for row in rows]
    except ValueError as error:
        raise HarnessError(f"cannot read nvidia-smi's answer: {rows}") from error


def memory_by_process() -> dict[int, int]:
    rows = _query("--query-compute-apps=pid,used_memory")
    return {int(row[0]): int(row[-1]) * 2**20 for row in rows if row[-1].isdigit()}


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that `cuda:0`, `cuda:1` and so on stand for, under CUDA_VISIBLE_DEVICES."""
    gpus = _all_gpus()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return gpus
    visible: list[Gpu] = []
    for name in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        visible += [gpu for gpu in gpus if name == str(gpu.index) or (name[:4] == "GPU-" and gpu.uuid.startswith(name))]
    return visible


def choose_gpus(device: str, arch: int | None) -> list[Gpu]:
    """Return the first GPU that fits and all of the same model, so that a verdict is about one kind of GPU."""
    if device == "cpu":
        return []
    numbered = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not numbered and device != "auto":
        raise BadInput(f"--tq-device={device}: choose auto, cpu or cuda:N")
    gpus = visible_gpus()
    listing = ", ".join(f"cuda:{i} {gpu.name} (sm_{gpu.arch})" for i, gpu in enumerate(gpus)) or "no GPU"
    if numbered:
        index = int(numbered[1] or 0)
        if index >= len(gpus):
            raise HarnessError(f"there is no {device}: nvidia-smi shows {listing}")
        gpus = [gpus[index]]
    fitting = [gpu for gpu in gpus if arch in (None, gpu.arch)]
    if arch and not fitting:
        raise HarnessError(
            f"-m sm{arch} needs an sm_{arch} GPU{f' at {device}' if numbered else ''}, and nvidia-smi shows {listing}."
            f"\nTo run what can be emulated: tqconf run -m sm{arch} --tq-device=cpu"
        )
    return [gpu for gpu in fitting if gpu.name == fitting[0].name]


def gpus_with_room(gpus: list[Gpu], processes: int) -> list[Gpu]:
    """Return as many of these GPUs as have room for an even share of the processes."""
    gpus = sorted(gpus, key=lambda gpu: gpu.free_bytes, reverse=True)
    for count in range(min(len(gpus), processes), 1, -1):
        if gpus[count - 1].free_bytes >= math.ceil(processes / count) * BYTES_PER_PROCESS:
            return gpus[:count]
    if gpus:
        gpus[0].require_free(processes * BYTES_PER_PROCESS)
    return gpus[:1]
