"""Check that this machine can run the suite. A GPU is used only if it has room, so this is safe beside a server."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tqconf.machine.gpus import GIB, Gpu, uuids_fastest_first, visible_gpus
from tqconf.outcomes.errors import HarnessError, describe
from tqconf.recipes.hami import NEEDED_BYTES
from tqconf.servers.engines.base import Remark
from tqconf.subjects.first_calls import first_calls

OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def check_torch(gpu: Gpu, cuda: str | None, built_for: list[str]) -> Iterator[Remark]:
    """Check that torch fits the GPU and its driver. Code for sm_80 runs on sm_86, and PTX on anything later."""
    if not cuda:
        yield "problem", "torch is built without CUDA"
        return
    built = [(kind, int(arch)) for kind, arch in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for))]
    if any(kind == "sm" and arch // 10 == gpu.arch // 10 and arch <= gpu.arch for kind, arch in built):
        yield "ok", f"torch has kernels for sm_{gpu.arch}, with CUDA {cuda}"
    elif any(kind == "compute" and arch <= gpu.arch for kind, arch in built):
        yield "warning", f"torch has only PTX for sm_{gpu.arch}, which the driver compiles at first use"
    else:
        yield "problem", f"torch has no kernels for sm_{gpu.arch}, only for {' '.join(built_for)}"
    if int(gpu.driver.split(".")[0]) < (oldest := OLDEST_DRIVER.get(cuda.split(".")[0], 0)):
        yield "problem", f"driver mismatch: CUDA {cuda} needs driver {oldest} or later, and this is {gpu.driver}"


def _check_gpus(gpus: list[Gpu]) -> Iterator[Remark]:
    if not gpus:
        yield "warning", "this machine shows no GPU, so cases can only be emulated, with --tq-device=cpu"
        return
    for gpu in gpus:
        memory = f"{gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free"
        yield "ok", f"{gpu.name}, sm_{gpu.arch}, driver {gpu.driver}, {memory}"
        if gpu.free_bytes < NEEDED_BYTES:
            yield "problem", f"serving a canary beside its control takes {NEEDED_BYTES / GIB:.0f} GiB"
        if gpu.unified:
            yield "warning", "it shares the host's memory: servers boot one at a time, and stop if that runs low"
    try:
        uuids_fastest_first()
    except HarnessError as error:
        yield "problem", str(error)
    try:
        import torch
    except Exception as error:
        yield "problem", f"torch does not import: {describe(error)}"
        return
    built_for = (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split()
    for gpu in {gpu.arch: gpu for gpu in sorted(gpus, key=lambda gpu: gpu.free_bytes)}.values():  # the emptiest
        yield from check_torch(gpu, torch.version.cuda, built_for)
        yield from _check_first_calls(gpu)


def _check_first_calls(gpu: Gpu) -> Iterator[Remark]:
    if gpu.free_bytes < NEEDED_BYTES:  # a CUDA context might take the memory that a running server is about to need
        yield "warning", f"no kernel was tried on {gpu.name}: free its memory, and run this again"
        return
    for call in first_calls(gpu, with_vllm=bool(find_spec("vllm"))):
        if call.outcome == "works":
            yield "ok", f"a call of {call.library} works on {gpu.name}"
        elif call.outcome == "unfinished":
            yield "warning", f"{call.library} was not judged on {gpu.name}: {call.why}"
        elif call.outcome != "absent":
            yield "problem", f"a call of {call.library} fails on {gpu.name}: {call.why}"


def _what_triton_lacks() -> Iterator[str]:
    """On a GPU, Triton builds a small C module for Python. Emulation needs none."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        yield f"Triton needs a C compiler, and finds no {' or '.join(compilers)}: install gcc, or name one in CC"
    folders = [sysconfig.get_path("include", "posix_prefix")]
    folders += [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    if not any(Path(folder, "Python.h").exists() for folder in folders if folder):
        package = f"python{sysconfig.get_python_version()}-dev"
        yield f"Triton needs Python.h, which is not in {folders[0]}: install Python's headers, such as {package}"


def _check_vllm() -> Iterator[Remark]:
    try:
        yield "ok", f"vLLM {metadata.version('vllm')}"
    except metadata.PackageNotFoundError:
        yield "warning", "vLLM is not installed in this environment"


def check_machine() -> tuple[list[Gpu], list[Remark]]:
    """Return the GPUs, and the remarks on them and on the installed build."""
    try:
        gpus = visible_gpus()
    except HarnessError as error:
        return [], [("problem", str(error)), *_check_vllm()]
    lacking: list[Remark] = [("problem" if gpus else "warning", text) for text in _what_triton_lacks()]
    return gpus, [*_check_gpus(gpus), *lacking, *_check_vllm()]


def as_text(remarks: list[Remark]) -> str:
    return "".join(f"{level:8} {text}\n" for level, text in remarks)
