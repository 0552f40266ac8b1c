"""Tell whether another process is using a GPU, by looking at it once this one has stopped using it.

The list of a GPU's processes would not do: in a container it lacks the others, and an idle one is harmless.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import monotonic, sleep

from tqconf.machine.gpus import Gpu
from tqconf.outcomes.errors import Inconclusive
from tqconf.outcomes.measurements import note
from tqconf.paths import PACKAGE

IDLE_PERCENT = 10  # of the time in which a kernel runs; allows for a desktop on the same GPU
OWN_LOAD_SECONDS = 2  # NVML looks back up to a second, so it shows this process's work for a while
IDLE_WITHIN_SECONDS = 10  # a server that boots uses the GPU in bursts
HARMLESS_SHARE = 0.02  # a load can cost nearly twice its share, and the closest floors allow 5%
WATCH_SECONDS = 3
POLL_SECONDS = 0.1
PROBE_SECONDS = 120  # importing torch can be slow


def require_idle(gpu: Gpu, within_seconds: float = IDLE_WITHIN_SECONDS) -> int:
    """Wait for a moment at which the GPU is idle, and return its busy percent. Raise Inconclusive if none comes."""
    give_up = monotonic() + within_seconds
    while (percent := gpu.busy_percent()) > IDLE_PERCENT:
        if monotonic() >= give_up:
            raise Inconclusive(f"another process keeps {gpu.name} {percent}% busy, so no speed is taken")
        sleep(POLL_SECONDS)
    return percent


def require_idle_after_own_work(gpu: Gpu) -> None:
    require_idle(gpu, within_seconds=OWN_LOAD_SECONDS)


def probe(gpu: Gpu) -> float:
    """Measure the share of its time that a busy process loses on this GPU. If that cannot be done, say why and give 0.

    NVML does not count the GPU's switches between processes, so a load that wakes often can read 0% and cost 15%.
    The probe has a process of its own, so that this one holds no memory that a server may need.
    """
    command = [sys.executable, "-m", "tqconf.machine.gpu_probe"]
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.uuid}
    try:
        done = subprocess.run(command, cwd=PACKAGE.parent, env=variables, capture_output=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise Inconclusive(f"a second of work on {gpu.name} did not end within {PROBE_SECONDS} seconds") from None
    if done.returncode == 0:
        return float(done.stdout.split()[-1])
    errors = re.findall(r"^[\w.]*Error: .*", done.stderr.decode(errors="replace"), re.MULTILINE)
    reason = errors[-1] if errors else f"it ended with status {done.returncode}"
    note("light load", f"only NVML could look for one, since the probe does not run: {reason}")
    return 0


def _require_harmless(gpu: Gpu, share: float) -> None:
    if share > HARMLESS_SHARE:
        raise Inconclusive(f"another process takes {share:.0%} of the time of {gpu.name}, so a low speed is not judged")


def require_no_light_load(gpu: Gpu) -> None:
    _require_harmless(gpu, probe(gpu))


def _watch(gpu: Gpu) -> None:
    """Raise Inconclusive unless NVML shows an idle GPU for some seconds."""
    percents = []
    end = monotonic() + WATCH_SECONDS
    while monotonic() < end:
        sleep(POLL_SECONDS)
        percents.append(require_idle(gpu, within_seconds=0))
    _require_harmless(gpu, median(percents) / 100)


@contextmanager
def undisturbed(gpu: Gpu) -> Iterator[None]:
    """Raise Inconclusive unless no other process uses the GPU, both before the code inside and right after it.

    A light load passes `require_idle`, and so do bursts. That check is enough for a pass, but an alarm needs this one.
    """
    sleep(OWN_LOAD_SECONDS)  # an idle reading may be from before this process's work, which the next one then shows
    require_idle(gpu)
    _watch(gpu)
    require_no_light_load(gpu)
    yield
    require_no_light_load(gpu)
    sleep(OWN_LOAD_SECONDS)
    _watch(gpu)
