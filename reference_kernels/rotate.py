"""The key rotation inside a kernel. The plain version is a product with `codebook.rotation`."""

import triton
import triton.language as tl
from torch import Tensor

from reference_kernels.formats import SlotFormat
from reference_kernels.tables import tables

MIN_WIDTH = 64


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """The fast Walsh-Hadamard transform of each row. Each level turns pairs (a, b) into (a + b, a - b)."""
    ROWS: tl.constexpr = x.shape[0]
    D: tl.constexpr = x.shape[1]
    sign = tl.where(tl.arange(0, 2) == 0, 0.0, -2.0)[None, None, :, None]
    for level in tl.static_range(int(D).bit_length() - 1):
        pairs = tl.reshape(x, (ROWS, D >> (level + 1), 2, 1 << level))
        x = tl.reshape(tl.sum(pairs, axis=2, keep_dims=True) + sign * pairs, (ROWS, D))
    return x * D**-0.5


def for_kernel(x: Tensor, fmt: SlotFormat) -> tuple[Tensor, bool]:
    """Keys or queries, and whether the kernel has yet to rotate them. Only a power of two has the fast transform.

    Attention pads a head to at least MIN_WIDTH columns, and the transform would mix the padding in.
    """
    if fmt.fp8_keys:
        return x, False
    if fmt.head_size.bit_count() == 1 and fmt.head_size >= MIN_WIDTH:
        return x, True
    return x.float() @ tables(fmt, x.device).rotation, False
