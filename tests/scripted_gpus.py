"""GPUs that exist only for NVML and for CUDA's list of them. The real pynvml loads the library of scripted_driver.c."""

import ctypes
import subprocess
import tempfile
import uuid
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pynvml

from tqconf.machine import gpus
from tqconf.machine.environment import USER_ENVIRONMENT


class ScriptedGpu(NamedTuple):
    name: str
    arch: int
    total_mib: int  # 0 with unified memory
    free_mib: int
    status: int = pynvml.NVML_SUCCESS
    busy_percent: int = 0  # below 0 if it does not tell


RTX_3090 = ScriptedGpu("NVIDIA GeForce RTX 3090", 86, 24576, 24000)
RTX_5090 = ScriptedGpu("NVIDIA GeForce RTX 5090", 120, 32607, 32000)
H100 = ScriptedGpu("NVIDIA H100 80GB HBM3", 90, 81559, 81000)
GB10 = ScriptedGpu("NVIDIA GB10", 121, 0, 0)
FIRST_ID = 0xA0


def uuid_of(index):
    return f"GPU-{uuid.UUID(bytes=bytes([FIRST_ID + index]) * 16)}"


@cache
def _scratch():
    """Compile the library once, into a folder that lasts as long as this process."""
    scratch = tempfile.TemporaryDirectory(prefix="tqconf-scripted-")
    library = Path(scratch.name, "libnvidia-ml.so.1")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("scripted_driver.c")], check=True)
    (library.parent / "cuda").mkdir()
    (library.parent / "cuda" / "libcuda.so.1").symlink_to(library)
    return scratch


def variables(listed, *, nvml_status=0, cuda_status=None):
    """Return what shows a new process these GPUs. Only with a `cuda_status` does it get the scripted CUDA too."""
    folder = _scratch().name
    rows = [
        f"{FIRST_ID + index:x} {gpu.status} {gpu.arch} {gpu.total_mib} {gpu.free_mib} {gpu.busy_percent} {gpu.name}"
        for index, gpu in enumerate(listed)
    ]
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        print(nvml_status, cuda_status or 0, "\n" + "\n".join(rows), file=file)
    return {"SCRIPTED_GPUS": file.name, "LD_LIBRARY_PATH": folder if cuda_status is None else f"{folder}:{folder}/cuda"}


def install(monkeypatch, listed, *, nvml_status=0, cuda_status=0, **user_variables):
    """Show this process these GPUs, as if the user had started it with these variables."""
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delitem(USER_ENVIRONMENT, name, raising=False)
    for name, value in (variables(listed, nvml_status=nvml_status, cuda_status=cuda_status) | user_variables).items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(USER_ENVIRONMENT, name, value)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(f"{_scratch().name}/libnvidia-ml.so.1"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(gpus, "LOCKS", Path(_scratch().name))
    gpus.uuids_fastest_first.cache_clear()
