"""A program that keeps a GPU busy with equal pieces of work, and prints the share of its time that others took."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

import torch

KERNELS_IN_A_PIECE = 100  # tiny ones, so on any GPU a piece is much shorter than a process's turn of about 2 ms
PIECES = 4000
WARM_UP_PIECES = 1000  # of those; an idle GPU first has to raise its clock


def time_pieces() -> list[float]:
    """Return each piece's time. A piece is one graph, so the host launches them faster than the GPU runs them."""
    counter = torch.zeros(1, device="cuda")
    piece = torch.cuda.CUDAGraph()
    with torch.cuda.graph(piece):
        for _ in range(KERNELS_IN_A_PIECE):
            counter += 1
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(PIECES)]
    for end in ends:
        piece.replay()
        end.record()
    torch.cuda.synchronize()
    return [earlier.elapsed_time(later) for earlier, later in pairwise(ends[WARM_UP_PIECES:])]


def share_lost(times: Sequence[float]) -> float:
    """Most pieces run within one turn. The few that another process interrupts raise the mean, but not the median."""
    return max(1 - median(times) / fmean(times), 0)


if __name__ == "__main__":
    print(share_lost(time_pieces()))
