"""Tell whether another process is using a GPU, by how busy it is once this one has stopped using it.

The list of a GPU's processes would not do: in a container it lacks the others, and an idle one is harmless.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, sleep

from tqconf.core.errors import Inconclusive
from tqconf.core.gpus import Gpu

IDLE_PERCENT = 10  # of the time in which a kernel runs; allows for a desktop on the same GPU
OWN_LOAD_SECONDS = 2  # NVML looks back up to a second, so it shows this process's work for a while
IDLE_WITHIN_SECONDS = 10  # a server that boots uses the GPU in bursts
WATCH_SECONDS = 3
POLL_SECONDS = 0.1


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


def _watch(gpu: Gpu) -> list[int]:
    """Return how busy the GPU is at each moment of some seconds. Raise Inconclusive unless it stays idle."""
    percents = []
    end = monotonic() + WATCH_SECONDS
    while monotonic() < end:
        sleep(POLL_SECONDS)
        percents.append(require_idle(gpu, within_seconds=0))
    return percents


@contextmanager
def undisturbed(gpu: Gpu) -> Iterator[list[int]]:
    """Raise Inconclusive unless the GPU is idle for some seconds, both before the code inside and right after it.

    A load that comes in bursts passes `require_idle`. That check is enough for a pass, but an alarm needs this one.
    Yield a list that gets every reading of those seconds, in percent. They show a light load, such as a desktop's.
    """
    require_idle(gpu)
    percents = _watch(gpu)
    yield percents
    require_idle_after_own_work(gpu)
    percents += _watch(gpu)
