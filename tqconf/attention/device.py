"""Run and time a subject's work on its device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tqconf.outcomes.blame import subject_code

LARGE_BUFFER_FLOATS = 2**26  # more than any GPU's L2 cache holds
QUEUED_WRITES = 32  # of such a buffer, which take 2 ms at 4 TB/s
TIMED_RUNS = 20


@contextmanager
def calling_subject(device: torch.device) -> Iterator[None]:
    """Call into a subject, and wait for the device: a GPU reports a kernel's error only then."""
    with subject_code():
        yield
        if device.type == "cuda":
            torch.cuda.synchronize()


def best_seconds(work: Callable[[], object]) -> float:
    """Return the seconds for which the work keeps the GPU busy, starting from a cold L2 cache.

    The host takes longer to launch a decode than the GPU does to run it. So the GPU first gets a queue of writes, and
    the host launches the work while those run. If the work waits for the GPU, the host's time after that counts.

    The fastest run counts: another process on the GPU can slow most runs tenfold, but cannot speed one up.
    """
    filler = torch.empty(LARGE_BUFFER_FLOATS, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    milliseconds: list[float] = []
    with subject_code():
        for _ in range(TIMED_RUNS):
            for _ in range(QUEUED_WRITES):
                filler.zero_()
            start.record()
            work()
            end.record()
            torch.cuda.synchronize()
            milliseconds.append(start.elapsed_time(end))
    return min(milliseconds) / 1e3


def copy_rate(device: torch.device) -> float:
    """Measure how many bytes the GPU reads and writes each second in a plain copy."""
    source = torch.randn(LARGE_BUFFER_FLOATS, device=device)
    copy = torch.empty_like(source)
    return 2 * source.nbytes / best_seconds(lambda: copy.copy_(source))


def matmul_rate(device: torch.device) -> float:
    """Measure how many floating-point operations the GPU does each second in a large product of bfloat16 matrices."""
    size = 4096
    left, right, product = torch.randn(3, size, size, dtype=torch.bfloat16, device=device)
    return 2 * size**3 / best_seconds(lambda: torch.mm(left, right, out=product))
