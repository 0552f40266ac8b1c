"""The subject's own kernels, compiled for the target whether or not such a card is present."""

import torch

from tqconf.attention.compiling import compile_kernels
from tqconf.core.measurements import assert_at_most, note
from tqconf.plugin.markers import by_preset, needs, requirement
from tqconf.plugin.state import Run
from tqconf.spec.architectures import architecture
from tqconf.spec.attention import Layer
from tqconf.spec.needs import Need
from tqconf.subjects.process import SubjectProcess


@requirement("KER-15")
@needs(Need.TRITON)
@by_preset(
    ("preset", "head_size", "dtype"),
    [
        ("k8v4", 128, torch.float16),
        ("k8v4", 256, torch.bfloat16),
        ("4bit_nc", 256, torch.float16),
        ("k3v4_nc", 256, torch.bfloat16),
        ("3bit_nc", 128, torch.bfloat16),
    ],
)
def test_kernels_compile_and_fit(
    subject_process: SubjectProcess, run: Run, preset: str, head_size: int, dtype: torch.dtype
) -> None:
    kernels = subject_process.call(
        compile_kernels, Layer(preset, head_size, query_heads=24, kv_heads=4, dtype=dtype, splits=32)
    )

    for k in kernels:
        note(k.kernel, f"{k.registers} registers, {k.spilled_bytes} B spilled, {k.shared_bytes} B shared")
    limit = 1024 * architecture(run.target.arch).shared_kb
    for k in kernels:
        assert_at_most(f"shared memory of {k.kernel}", k.shared_bytes, limit, "too-big")
