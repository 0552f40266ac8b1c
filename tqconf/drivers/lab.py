"""Where a kernel or engine case gets its driver."""

from dataclasses import replace

import torch

from tqconf.cards import GIB
from tqconf.drivers.bench import Bench
from tqconf.drivers.cache import Placement
from tqconf.drivers.engine import Engine
from tqconf.drivers.row_bench import RowBench
from tqconf.subjects.api import Deployment, Layer, Subject
from tqconf.target import Target


class Lab:
    def __init__(self, subject: Subject, target: Target, seed: int, own_preset: str | None = None) -> None:
        self.subject, self.target, self.seed, self._own_preset = subject, target, seed, own_preset
        self.device = torch.device(target.device)

    def bench(self, layer: Layer, placement: Placement | None = None) -> Bench:
        """A subject with a layout of its own gets its preset in place of the layer's."""
        kind = Bench
        if self._own_preset:
            kind, layer = RowBench, replace(layer, preset=self._own_preset)
        return kind(self.subject, layer, self.device, self.seed, self._with_room(placement))

    def engine(self, deployment: Deployment, placement: Placement | None = None) -> Engine:
        """A subject has one workspace, so a new engine or bench ends the life of the one before."""
        return Engine(self.subject, deployment, self.device, self.seed, self._with_room(placement))

    def _with_room(self, placement: Placement | None) -> Placement:
        if placement and placement.offset_bytes and self.target.card:
            self.target.card.require_free(placement.offset_bytes + GIB)
        return placement or Placement()

    def clean_up(self) -> bool:
        """Give the case's GPU memory back. False if the case killed the CUDA context."""
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            except RuntimeError:
                return False
        return True
