"""Run and time a subject's work on its device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tqconf.core.blame import subject_code


@contextmanager
def calling_subject(device: torch.device) -> Iterator[None]:
    """Call into a subject, and wait for the device: a GPU reports a kernel's error only then."""
    with subject_code():
        yield
        if device.type == "cuda":
            torch.cuda.synchronize()


def best_seconds(work: Callable[[], object]) -> float:
    """Time the work on the GPU, after a warm-up, with the L2 cache emptied before each run.

    The fastest run counts: another process on the GPU can slow most runs tenfold, but cannot speed one up.
    """
    from triton.testing import do_bench

    with subject_code():
        return float(do_bench(work, warmup=10, rep=150, return_mode="min")) / 1e3


def copy_rate(device: torch.device) -> float:
    """Measure how many bytes the GPU reads and writes each second in a plain copy."""
    source = torch.randn(2**26, device=device)
    copy = torch.empty_like(source)
    return 2 * source.nbytes / best_seconds(lambda: copy.copy_(source))


def matmul_rate(device: torch.device) -> float:
    """Measure how many floating-point operations the GPU does each second in a large product of bfloat16 matrices."""
    size = 4096
    left, right, product = torch.randn(3, size, size, dtype=torch.bfloat16, device=device)
    return 2 * size**3 / best_seconds(lambda: torch.mm(left, right, out=product))
