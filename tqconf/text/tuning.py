"""Which environment variables tune a build."""

import re

_TUNING = re.compile(
    r"(VLLM|GENESIS|CUDA|NCCL|TRITON|PYTORCH|TORCH\w*|FLA|FLASHINFER|OMP|GGML|LLAMA|TURBO\w*|TQ)_|TQCONF_BACKEND"
)


def is_tuning(name: str) -> bool:
    """Tell whether a variable can change what a build does."""
    return _TUNING.match(name) is not None
