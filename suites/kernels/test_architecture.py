"""The subject's own kernels, compiled for the target whether or not such a card is present."""

import pytest
import torch

from tqconf.catalog import requirement
from tqconf.checks.limits import assert_at_most, note
from tqconf.child import Child
from tqconf.drivers.compiling import compile_kernels
from tqconf.subjects.api import Layer
from tqconf.target import Target

# For one block, with the opt-in. Every target card has 99 KB; only the data-centre cards have more.
SHARED_KB = {80: 163, 90: 227, 100: 227}


@requirement("KER-15")
@pytest.mark.needs("triton")
@pytest.mark.parametrize(
    ("preset", "head_size", "dtype"),
    [
        ("k8v4", 128, torch.float16),
        ("k8v4", 256, torch.bfloat16),
        ("4bit_nc", 256, torch.float16),
        ("k3v4_nc", 256, torch.bfloat16),
        ("3bit_nc", 128, torch.bfloat16),
    ],
)
def test_kernels_compile_and_fit(child: Child, target: Target, preset: str, head_size: int, dtype: torch.dtype) -> None:
    kernels = child.call(compile_kernels, Layer(preset, head_size, query_heads=24, kv_heads=4, dtype=dtype, splits=32))

    for k in kernels:
        note(k.kernel, f"{k.registers} registers, {k.spilled_bytes} B spilled, {k.shared_bytes} B shared")
    for k in kernels:
        assert_at_most(f"shared memory of {k.kernel}", k.shared_bytes, 1024 * SHARED_KB.get(target.arch, 99), "too-big")
