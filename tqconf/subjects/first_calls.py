"""Before any case, make one tiny call of each compiled kernel library, to learn whether this machine can run it.

A driver that is too old for a build's PTX, or a missing compiler, would otherwise crash every case and server.
To try it on the first GPU: python -m tqconf.subjects.first_calls
"""

import io
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Literal

from tqconf.diagnosis import diagnose
from tqconf.diagnosis.machine import machine_fault_in_log
from tqconf.machine.gpus import Gpu, choose_gpus, lock_gpu
from tqconf.outcomes.errors import HarnessError
from tqconf.spec.target import Target
from tqconf.text.output import redacted

PROGRAM = "tqconf.subjects.vllm.tiny_calls"
CALLING, WORKS, ABSENT = "tqconf calls ", "tqconf: it works", "tqconf: the build lacks it"  # what that program prints
SECONDS = 300  # it takes a few, unless the driver has to compile PTX

Outcome = Literal["works", "absent", "machine", "build", "unfinished"]  # the third and fourth say who is at fault


@dataclass(frozen=True)
class FirstCall:
    library: str
    outcome: Outcome
    why: str = ""


def _read_call(library: str, output: str, ending: FirstCall | None = None) -> FirstCall:
    """Judge a call by what was printed during it. Return `ending` if that shows neither success nor an error."""
    if WORKS in output or ABSENT in output:
        return FirstCall(library, "works" if WORKS in output else "absent")
    found = diagnose(io.BytesIO(output.encode()))
    if fault := machine_fault_in_log(found):
        return FirstCall(library, "machine", fault)
    if found.failure:
        return FirstCall(library, "build", found.failure.lines[-1].strip())
    return ending or FirstCall(library, "build", "it failed without a word")


def first_calls(gpu: Gpu | None, *, with_vllm: bool, seconds: float = SECONDS) -> list[FirstCall]:
    """Call torch, Triton and perhaps vLLM's libraries in a child process. Without a GPU, Triton only interprets."""
    with tempfile.TemporaryDirectory(prefix="tqconf-calls-") as scratch, lock_gpu(gpu, exclusive=False):
        variables = {
            **os.environ,
            **(gpu.environment() if gpu else {"CUDA_VISIBLE_DEVICES": ""}),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # so that it finds the vLLM that we find
            "TRITON_INTERPRET": "0" if gpu else "1",
            "TRITON_CACHE_DIR": scratch,  # a kernel from the cache would need no compiler
        }
        command = [
            sys.executable,
            "-u",
            "-m",
            PROGRAM,
            "cuda" if gpu else "cpu",
            *(["--with-vllm"] if with_vllm else []),
        ]
        outcome: Outcome
        try:
            done = subprocess.run(
                command, env=variables, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
            )
            output, outcome, why = done.stdout, "build", f"its process ended with status {done.returncode}"
        except subprocess.TimeoutExpired as expired:
            output, outcome, why = expired.stdout or b"", "unfinished", f"it did not return within {seconds:g} s"
    before, *sections = redacted(output.decode(errors="replace")).split(CALLING)
    calls = [section.partition("\n")[::2] for section in sections] or [("torch", before)]
    *earlier, (library, last) = calls
    return [*(_read_call(*call) for call in earlier), _read_call(library, last, FirstCall(library, outcome, why))]


def check_kernel_libraries(target: Target, seconds: float = SECONDS) -> None:
    """Raise a HarnessError if the machine cannot run a library that the target needs.

    A failure of the build's own is not excused here: the cases meet it, and judge it.
    """
    if target.gpu and target.kind.uses_torch:
        for call in first_calls(target.gpu, with_vllm=bool(target.kind.package), seconds=seconds):
            if call.outcome == "machine":
                where = f"{target.gpu.name} with driver {target.gpu.driver}"
                raise HarnessError(f"{call.library} cannot run on {where}: {call.why}")


if __name__ == "__main__":
    for one in first_calls(next(iter(choose_gpus("auto", None)), None), with_vllm=True):
        print(f"{one.outcome:10} {one.library} {one.why}")
