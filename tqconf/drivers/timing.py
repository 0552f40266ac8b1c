"""Timing on a GPU."""

from collections.abc import Callable

import torch

from tqconf.outcomes import subject_code


def best_seconds(work: Callable[[], object]) -> float:
    """By device events, after a warm-up, with the L2 cache emptied before each run.

    The fastest run counts: another process on the card can slow most runs tenfold, but cannot speed one up.
    """
    from triton.testing import do_bench

    with subject_code():
        return float(do_bench(work, warmup=20, rep=500, return_mode="min")) / 1e3


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written, each second."""
    source = torch.randn(2**26, device=device)
    copy = torch.empty_like(source)
    return 2 * source.nbytes / best_seconds(lambda: copy.copy_(source))
