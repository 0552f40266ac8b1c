"""The subject's own kernels, compiled for the target whether or not such a card is present."""

import torch

from tqconf.plugin.markers import by_preset, needs, requirement
from tqconf.plugin.state import Run
from tqconf.spec.attention import Layer
from tqconf.spec.needs import Need
from tqconf.subjects.process import SubjectProcess

from .shared_checks import assert_compiles_and_fits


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
    compiler_process: SubjectProcess, run: Run, preset: str, head_size: int, dtype: torch.dtype
) -> None:
    layer = Layer(preset, head_size, query_heads=24, kv_heads=4, dtype=dtype, splits=32)

    assert_compiles_and_fits(compiler_process, layer, run.target.arch)
