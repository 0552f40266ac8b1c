"""Capture and replay: a real CUDA graph on a GPU, a simulated one on the CPU."""

import re
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tqconf.emulation.graph import SimulatedGraph
from tqconf.outcomes.errors import Violation, describe

_HOST_READ = re.compile("synchronizing CUDA operation|between CPU and CUDA tensors during|when stream is capturing")


class CudaGraph:
    def __init__(self) -> None:
        self._graph = torch.cuda.CUDAGraph()

    def capture(self, work: Callable[[], Tensor]) -> Tensor:
        """Record the work, and return the tensor that each replay fills."""
        with warnings.catch_warnings(), torch.cuda.graph(self._graph):
            warnings.simplefilter("ignore")
            torch.cuda.set_sync_debug_mode("error")  # raise before a wait can invalidate the stream
            try:
                return work()
            except RuntimeError as error:
                if _HOST_READ.search(str(error)):
                    raise Violation("host-read", describe(error)) from error
                raise
            finally:
                torch.cuda.set_sync_debug_mode("default")

    def replay(self) -> None:
        self._graph.replay()


def new_graph(buffers: Sequence[Tensor]) -> CudaGraph | SimulatedGraph:
    """Return a graph for work on these device buffers."""
    return CudaGraph() if buffers[0].is_cuda else SimulatedGraph(buffers)
