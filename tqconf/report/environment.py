"""What a report says about the machine."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata

from tqconf import __version__
from tqconf.report.secrets import scrub_settings

_TUNING = re.compile(
    r"(VLLM|GENESIS|CUDA|NCCL|TRITON|PYTORCH|TORCH\w*|FLA|FLASHINFER|OMP|GGML|LLAMA|TURBO\w*|TQ)_|TQCONF_BACKEND"
)


def describe_machine(recipe_variables: dict[str, str]) -> dict[str, str]:
    found = {"suite": __version__, "python": platform.python_version(), "machine": platform.machine()}
    for name in ("torch", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    tuning = {name: value for name, value in sorted(os.environ.items()) if _TUNING.match(name)}
    return found | scrub_settings(tuning | recipe_variables)
