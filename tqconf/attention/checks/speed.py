"""Hold the speed of a path to a share of what the same GPU does at best, and to this card's own floor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from tqconf.attention.device import copy_rate, matmul_rate
from tqconf.core.gpus import Gpu
from tqconf.core.measurements import assert_at_least, note, note_speed
from tqconf.spec.floors import TOKENS_PER_SECOND, Floors, kernels_name

_RATES = {"copy": copy_rate, "matmul": matmul_rate}
_UNITS = {"copy": ("GB/s", 1e9), "matmul": ("TFLOP/s", 1e12)}


@dataclass(frozen=True)
class TimedPath:
    name: Literal["store", "decode", "verify", "prefill"]
    seconds: float
    tokens: int  # new ones
    bound_by: Literal["copy", "matmul"]
    work: float  # the bytes that it has to move, or the floating-point operations that it has to do


def assert_paths_fast_enough(paths: Sequence[TimedPath], preset: str, floors: Floors, gpu: Gpu) -> None:
    best = {bound: _RATES[bound](torch.device("cuda")) for bound in {path.bound_by for path in paths}}
    gpu.require_idle()
    note("card", gpu.name)
    note("recipe", kernels_name(preset))
    shares = {path: path.work / path.seconds / best[path.bound_by] for path in paths}
    for path, share in shares.items():
        unit, size = _UNITS[path.bound_by]
        rate = path.work / path.seconds / size
        of_the_gpu = f"the {path.bound_by} rate of {best[path.bound_by] / size:.0f} {unit}"
        note(path.name, f"{rate:.0f} {unit}, {share:.2%} of {of_the_gpu}")
        note_speed(f"{path.name} {unit}", rate)
        note_speed(f"{path.name} {TOKENS_PER_SECOND}", path.tokens / path.seconds)

    for path, share in shares.items():
        least = floors.ratio(f"{path.name}_over_{path.bound_by}", preset)
        hint = f"the suite's floors for this architecture are {floors.origin}"
        assert_at_least(f"{path.name}'s share of the {path.bound_by} rate", share, least, "too-slow", hint)
        if own := floors.speed(gpu.name, kernels_name(preset), path.name):
            speed = path.tokens / path.seconds
            assert_at_least(f"{path.name} {TOKENS_PER_SECOND}", speed, own.tokens_per_second, "too-slow", own.source)
