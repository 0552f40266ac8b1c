"""The user's environment variables."""

import os
import re

USER_ENVIRONMENT = dict(os.environ)  # from before this process chose its device; servers start with these

_TUNING = re.compile(
    r"(VLLM|GENESIS|CUDA|NCCL|TRITON|PYTORCH|TORCH\w*|FLA|FLASHINFER|OMP|GGML|LLAMA|TURBO\w*|TQ)_|TQCONF_BACKEND"
)


def is_tuning(name: str) -> bool:
    """Tell whether a variable can change what a build does."""
    return _TUNING.match(name) is not None


def tuning_variables() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if is_tuning(name)}
