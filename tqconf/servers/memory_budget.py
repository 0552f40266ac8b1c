"""How many servers this machine has room for at once."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from tqconf.machine import host_memory
from tqconf.machine.gpus import BYTES_PER_PROCESS, GIB, Gpu
from tqconf.servers.engines.base import Recipe
from tqconf.servers.launcher import SPARE_BYTES
from tqconf.servers.placement import gpus_of

CORES_PER_SERVER = 2
SERVERS_OF_A_CASE = 3  # a wrong answer is checked against the control, and against the server without speculation
HOST_BYTES_PER_PROCESS = 2 * GIB  # an estimate, for one that runs kernel and engine cases


def _host_bytes(recipe: Recipe) -> int:
    """Estimate the host memory of a server, beside its model."""
    return recipe.engine.host_bytes * recipe.settings.gpus


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that is left for servers."""

    gpu: Gpu | None
    gpu_bytes: int
    host_bytes: int
    other_processes: int = 0  # of this run, whose share has been set aside

    @classmethod
    def now(cls, gpu: Gpu | None, other_processes: int = 0, recipes: Iterable[Recipe] = ()) -> "MemoryBudget":
        """Measure what is free, on the fullest GPU that these recipes use.

        The other processes may not have taken their memory yet, so it is kept for them.
        """
        kept_on_host = other_processes * HOST_BYTES_PER_PROCESS
        gpu_bytes = 0
        if gpu:
            further = {one for recipe in recipes if recipe.settings.gpus > 1 for one in gpus_of(recipe, gpu)}
            left_by_others = gpu.free_bytes - other_processes * BYTES_PER_PROCESS
            gpu_bytes = min(gpu.free_now(), left_by_others, *(one.free_bytes for one in further))
            gpu_bytes -= SPARE_BYTES + kept_on_host if gpu.unified else 0
        return cls(gpu, max(gpu_bytes, 0), max(host_memory.available_bytes() - kept_on_host, 0), other_processes)

    def share(self, recipe: Recipe) -> Fraction:
        """Return how much of the room a server takes, by what is scarcest. Above 1, it does not fit at all."""
        of_memory = max(Fraction(needed, max(left, 1)) for needed, left in self._needed_and_left(recipe).values())
        return max(of_memory, Fraction(1, self._most_at_once(recipe)))

    def capacity(self, recipe: Recipe) -> int:
        """Return how many such servers can be up at once, which may be none."""
        return 1 // self.share(recipe)

    def _most_at_once(self, recipe: Recipe) -> int:
        if recipe.canary:
            by_cores = len(os.sched_getaffinity(0)) // CORES_PER_SERVER if self.gpu else 0
            return max(by_cores, SERVERS_OF_A_CASE)
        if self.gpu is None and _file_bytes(recipe):
            with_model = _host_bytes(recipe) + _file_bytes(recipe)
            return 2 if 2 * with_model <= self.host_bytes else 1
        return 1  # a real model takes the GPU for itself, and one that is yet to come has any size

    def describe(self, recipe: Recipe) -> str:
        """Say how much the server takes of the scarcest kind of memory, and how much of that is left."""
        kinds = self._needed_and_left(recipe)
        kind, (needed, left) = min(kinds.items(), key=lambda item: item[1][1] / item[1][0])
        beside = f" beside {self.other_processes} other processes of -n" if self.other_processes else ""
        return f"{recipe.name} takes about {needed / GIB:.1f} GiB of {kind}, and {left / GIB:.1f} GiB are left{beside}"

    def _needed_and_left(self, recipe: Recipe) -> dict[str, tuple[int, int]]:
        on_host = _host_bytes(recipe)
        kinds = {"the host's or the cgroup's memory": (on_host, self.host_bytes)}
        if self.gpu and recipe.canary:
            on_gpu = recipe.engine.canary_bytes(recipe)
            if self.gpu.unified:
                kinds["unified memory"] = on_gpu + on_host, self.gpu_bytes
            else:
                kinds["the GPU's memory"] = on_gpu, self.gpu_bytes
        return kinds


def _file_bytes(recipe: Recipe) -> int:
    """Return the size of a real model that is one file on this machine, and otherwise 0."""
    return Path(recipe.model).stat().st_size if isinstance(recipe.model, str) and os.path.isfile(recipe.model) else 0
