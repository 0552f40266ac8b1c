"""List the machine's GPUs through NVML, which makes no CUDA context, and choose among them."""

import fcntl
import math
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pynvml

from tqconf.machine import cuda_order
from tqconf.outcomes.errors import HarnessError
from tqconf.text.bad_input import BadInput

GIB = 2**30
BYTES_PER_PROCESS = 2 * GIB  # a CUDA context and the largest ordinary case
LARGE_STEP_BYTES = 12 * GIB  # for a step at a real model's sizes: the subject's memory and the oracle's
LOCKS = Path("/dev/shm")  # the same for every user and TMPDIR, and in every container that has `--ipc host`
VISIBLE, ORDER, BY_BUS = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


@dataclass(frozen=True)
class Gpu:
    index: int  # as NVML counts, which is by PCI bus
    uuid: str
    name: str
    arch: int  # 120 for sm_120
    driver: str
    total_bytes: int
    free_bytes: int
    unified: bool  # it shares the host's memory, as GB10 does

    def environment(self) -> dict[str, str]:
        """Return the variables that make this the only GPU which a process sees, even one that imports vLLM."""
        return showing_only([self], by_uuid=False)

    def free_now(self) -> int:
        return next((gpu.free_bytes for gpu in all_gpus() if gpu.uuid == self.uuid), 0)

    def require_free(self, needed: int) -> None:
        if (free := self.free_now()) < needed:
            raise HarnessError(f"{self.name} has {free / GIB:.1f} GiB free and this needs {needed / GIB:.1f} GiB")

    def busy_percent(self) -> int:
        """Return how much of the last moment any process had a kernel running, or 0 if NVML does not tell."""
        with _devices() as handles, suppress(pynvml.NVMLError):
            for handle in handles:
                if pynvml.nvmlDeviceGetUUID(handle) == self.uuid:
                    return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        return 0

    def lock_file(self) -> Path:
        """Return the file whose lock all runs on this machine share, and create it if need be."""
        path = LOCKS / f"tqconf-{self.uuid}.lock"
        with suppress(FileExistsError):  # it may be another user's
            path.touch(exist_ok=False)
            path.chmod(0o644)
        return path


def showing_only(gpus: Sequence[Gpu], *, by_uuid: bool) -> dict[str, str]:
    """Return the variables that show a process these GPUs, in this order.

    vLLM before 0.24.0 takes only numbers, and gives the same one to CUDA and to NVML. So CUDA is told to count as
    NVML does.
    """
    return {ORDER: BY_BUS, VISIBLE: ",".join(gpu.uuid if by_uuid else str(gpu.index) for gpu in gpus)}


@contextmanager
def lock_gpu(*gpus: Gpu | None, exclusive: bool) -> Iterator[None]:
    """Hold the lock of each GPU. Timing takes it exclusively."""
    with ExitStack() as held:
        for path in sorted({gpu.lock_file() for gpu in gpus if gpu}):  # in one order, or two runs could deadlock
            fcntl.flock(held.enter_context(path.open()), fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


@contextmanager
def _devices() -> Iterator[list[Any]]:
    """Open NVML, and yield a handle for each GPU that this process may use. Without a driver there is none."""
    with ExitStack() as opened:
        try:
            handles = []
            with suppress(pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
                pynvml.nvmlInit()
                opened.callback(pynvml.nvmlShutdown)
                for index in range(pynvml.nvmlDeviceGetCount()):
                    with suppress(pynvml.NVMLError_NoPermission):  # a scheduler has given it to another job
                        handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
            yield handles
        except pynvml.NVMLError_LibRmVersionMismatch:
            raise HarnessError(
                "driver mismatch: NVIDIA's libraries and its kernel module have different versions, as after an "
                "update of the driver. Reboot, or reload the module"
            ) from None
        except pynvml.NVMLError as error:
            raise HarnessError(f"NVML cannot read the GPUs: {error} (NVML error {error.value})") from None


def _read(index: int, handle: Any) -> Gpu:
    total_bytes = free_bytes = 0
    with suppress(pynvml.NVMLError_NotSupported):  # it has no memory of its own
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total_bytes, free_bytes = memory.total, memory.free
    host = psutil.virtual_memory()
    unified = total_bytes in (0, host.total)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        arch=10 * major + minor,
        driver=pynvml.nvmlSystemGetDriverVersion(),
        total_bytes=host.total if unified else total_bytes,
        free_bytes=host.available if unified else free_bytes,
        unified=unified,
    )


def all_gpus() -> list[Gpu]:
    """Return the GPUs in NVML's order, whatever CUDA_VISIBLE_DEVICES says."""
    with _devices() as handles:
        return [_read(index, handle) for index, handle in enumerate(handles)]


def memory_by_process() -> dict[int, int]:
    used: Counter[int] = Counter()
    with _devices() as handles:
        for handle in handles:
            with suppress(pynvml.NVMLError):  # many sandboxes do not list processes
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                    used[process.pid] += process.usedGpuMemory or 0
    return dict(used)


@cache
def uuids_fastest_first() -> list[str]:
    """Ask CUDA for its default order. Raise a HarnessError, which names the cause, if CUDA does not start."""
    variables = {name: value for name, value in os.environ.items() if name not in (VISIBLE, ORDER)}
    asked = subprocess.run([sys.executable, "-I", cuda_order.__file__], env=variables, capture_output=True, text=True)
    if asked.returncode:
        raise HarnessError(f"CUDA does not start: {''.join(asked.stderr.splitlines()[-1:])}")
    return asked.stdout.split()


def named_gpus(names: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs of a list of numbers and UUIDs. As in CUDA, it ends before a name that does not fit one GPU."""
    found: list[Gpu] = []
    for name in map(str.strip, names.split(",")):
        fitting = [
            gpu
            for number, gpu in enumerate(gpus)
            if name == str(number) or (name.startswith("GPU-") and gpu.uuid.startswith(name))
        ]
        if len(fitting) != 1:
            break
        found += fitting
    return found


def visible_gpus(variables: Mapping[str, str] = os.environ, among: Sequence[Gpu] | None = None) -> list[Gpu]:
    """Return the GPUs that `cuda:0`, `cuda:1` and so on stand for, in a process that has these variables."""
    names = variables.get(VISIBLE)
    if names == "":
        return []
    gpus = all_gpus() if among is None else list(among)
    only_uuids = names is not None and all(name.strip().startswith("GPU-") for name in names.split(","))
    if len({gpu.name for gpu in gpus}) > 1 and variables.get(ORDER) != BY_BUS and not only_uuids:
        gpus = [gpu for uuid in uuids_fastest_first() for gpu in gpus if gpu.uuid == uuid]
    return gpus if names is None else named_gpus(names, gpus)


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
            raise HarnessError(f"there is no {device}: this machine shows {listing}")
        gpus = [gpus[index]]
    fitting = [gpu for gpu in gpus if arch in (None, gpu.arch)]
    if arch and not fitting:
        where = f" at {device}" if numbered else ""
        raise HarnessError(
            f"-m sm{arch} needs an sm_{arch} GPU{where}, and this machine shows {listing}."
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
