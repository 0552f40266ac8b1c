"""The memory limit that HAMi puts on a container's GPU."""

import re
from collections.abc import Iterator, Mapping

from tqconf.machine.gpus import GIB
from tqconf.servers.engines.base import CANARY_SERVER_BYTES, Remark

NEEDED_BYTES = 2 * CANARY_SERVER_BYTES + GIB  # a canary's server and its control


def memory_limits(variables: Mapping[str, str]) -> dict[str, int]:
    """Return the bytes that each of HAMi's variables allows. A value that it cannot read allows none."""
    limits = {}
    for name, limit in variables.items():
        if name.startswith("CUDA_DEVICE_MEMORY_LIMIT"):
            found = re.fullmatch(r"(\d+)([kmg]?)", limit.strip().lower())
            limits[name] = int(found[1]) * 1024 ** " kmg".index(found[2] or " ") if found else 0
    return limits


def check_hami(variables: Mapping[str, str]) -> Iterator[Remark]:
    for name, size in memory_limits(variables).items():
        if size < NEEDED_BYTES:
            yield "problem", f"HAMi's {name} is {variables[name]!r}: set a real limit, such as 24000m"
        else:
            yield "ok", f"HAMi limits the GPU to {variables[name]}"
