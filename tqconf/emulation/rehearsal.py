"""Run a step's host code at a size that a CPU could not compute. Tensors get their real shapes, but no contents."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tqconf.emulation import graph
from tqconf.emulation.operations import OperationRunner, tensors_in

LARGE_FLOATS = 2**16  # elements. Lengths and block tables are integers, which are always computed.
_ALWAYS_RUN = {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _compute_unless_large(op: Any, *args: Any, **kwargs: Any) -> Any:
    is_large = any(x.is_floating_point() and x.numel() > LARGE_FLOATS for x in tensors_in(args, kwargs))
    if not is_large or op.is_view or not _ALWAYS_RUN.isdisjoint(op.tags):
        return op(*args, **kwargs)
    shapes, named_shapes = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
    result = op(*shapes, **named_shapes | ({"device": "meta"} if "device" in kwargs else {}))
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map_only(Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), result)


@contextmanager
def skipping_arithmetic() -> Iterator[None]:
    """Skip every kernel, and every torch operation on a large float tensor, whose memory is then never touched."""
    with patch.object(graph, "runs_kernels", False), OperationRunner(_compute_unless_large):
        yield
