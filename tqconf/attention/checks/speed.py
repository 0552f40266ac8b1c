"""Hold the speed of a path to a share of what the same GPU does at best, and to this card's own floor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from tqconf.attention.device import copy_rate, matmul_rate
from tqconf.machine.gpu_load import require_idle, undisturbed
from tqconf.machine.gpus import Gpu
from tqconf.outcomes.measurements import assert_at_least, note, note_speed
from tqconf.spec.floors import SLOWER, TOKENS_PER_SECOND, Floors, kernels_name

RATES = {"copy": copy_rate, "matmul": matmul_rate}
_UNITS = {"copy": ("GB/s", 1e9), "matmul": ("TFLOP/s", 1e12)}


@dataclass(frozen=True)
class TimedPath:
    name: Literal["store", "decode", "verify", "prefill"]
    time: Callable[[], float]  # runs the path, and returns its seconds
    tokens: int  # new ones
    bound_by: Literal["copy", "matmul"]
    work: float  # the bytes that it has to move, or the floating-point operations that it has to do


@dataclass(frozen=True)
class _Limit:
    figure: str
    value: float
    least: float
    source: str


@dataclass(frozen=True)
class _Measured:
    path: TimedPath
    seconds: float
    best_rate: float  # the GPU's, for the kind of work that bounds the path

    @property
    def share(self) -> float:
        return self.path.work / self.seconds / self.best_rate

    @property
    def speeds(self) -> dict[str, float]:
        unit, size = _UNITS[self.path.bound_by]
        return {
            f"{self.path.name} {unit}": self.path.work / self.seconds / size,
            f"{self.path.name} {TOKENS_PER_SECOND}": self.path.tokens / self.seconds,
        }

    def limits(self, preset: str, floors: Floors, gpu: Gpu) -> list[_Limit]:
        name, bound = self.path.name, self.path.bound_by
        least = floors.ratio(f"{name}_over_{bound}", preset)
        source = f"the suite's floors for this architecture are {floors.origin}"
        limits = [_Limit(f"{name}'s share of the {bound} rate", self.share, least, source)]
        if own := floors.speed(gpu.name, kernels_name(preset), name):
            figure = f"{name} {TOKENS_PER_SECOND}"
            limits.append(_Limit(figure, self.speeds[figure], own.tokens_per_second, own.source))
        return limits

    def note(self) -> None:
        name, bound = self.path.name, self.path.bound_by
        unit, size = _UNITS[bound]
        of_the_gpu = f"the {bound} rate of {self.best_rate / size:.0f} {unit}"
        note(name, f"{self.speeds[f'{name} {unit}']:.0f} {unit}, {self.share:.2%} of {of_the_gpu}")
        for figure, speed in self.speeds.items():
            note_speed(figure, speed)


def _measure(paths: Sequence[TimedPath]) -> list[_Measured]:
    best = {bound: RATES[bound](torch.device("cuda")) for bound in {path.bound_by for path in paths}}
    return [_Measured(path, path.time(), best[path.bound_by]) for path in paths]


def assert_paths_fast_enough(
    paths: Sequence[TimedPath], preset: str, floors: Floors, gpu: Gpu, baseline: Mapping[str, float]
) -> None:
    """Time the paths. If one misses a floor or is slower than in the baseline, a second, watched timing counts."""

    def raises_an_alarm(one: _Measured) -> bool:
        is_slower = any(speed < SLOWER * baseline.get(figure, 0) for figure, speed in one.speeds.items())
        return is_slower or any(limit.value < limit.least for limit in one.limits(preset, floors, gpu))

    measured = _measure(paths)
    require_idle(gpu)
    if any(map(raises_an_alarm, measured)):
        with undisturbed(gpu):
            measured = _measure(paths)

    note("card", gpu.name)
    note("recipe", kernels_name(preset))
    for one in measured:
        one.note()
    for one in measured:
        for limit in one.limits(preset, floors, gpu):
            assert_at_least(limit.figure, limit.value, limit.least, "too-slow", limit.source)
