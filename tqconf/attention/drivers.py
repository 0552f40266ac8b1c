"""Where a kernel or engine case gets its driver."""

from operator import methodcaller

import torch

from tqconf.attention.cache import Placement
from tqconf.attention.engine_driver import EngineDriver
from tqconf.attention.kernel_driver import KernelDriver
from tqconf.emulation.operations import memory_use
from tqconf.machine.gpus import GIB, LARGE_STEP_BYTES
from tqconf.outcomes.blame import subject_code
from tqconf.outcomes.errors import HarnessError
from tqconf.spec.attention import EngineConfig, Layer, Subject
from tqconf.spec.deployment import Deployment, EffectiveSettings
from tqconf.spec.target import Target

LARGE_STEP_TOKENS = 8192


class Drivers:
    """The maker of one case's drivers. A subject has one workspace, so a new driver ends the life of the one before."""

    def __init__(self, subject: Subject, target: Target, seed: int, presets: tuple[str, ...]) -> None:
        self.seed = seed
        self.device = torch.device(target.device)
        self._subject = subject
        self._gpu = target.gpu
        self._presets = presets

    def kernels(self, layer: Layer, placement: Placement = Placement()) -> KernelDriver:
        self._check(layer, placement)
        return KernelDriver(self._subject, layer, self.device, self.seed, placement)

    def engine(self, config: EngineConfig, placement: Placement = Placement(), *, offset: bool = False) -> EngineDriver:
        """With `offset`, all scores share a large one: see offset_inputs.py."""
        self._check(config.layer, placement)
        if self._gpu and config.step_tokens > LARGE_STEP_TOKENS:
            self._gpu.require_free(LARGE_STEP_BYTES)
        return EngineDriver(self._subject, config, self.device, self.seed, placement, offset=offset)

    def settings_of(self, deployment: Deployment) -> EffectiveSettings:
        """Return what the subject's own argument parser and configuration make of a deployment."""
        settings: EffectiveSettings = methodcaller("settings_of", deployment)(self._subject)
        return settings

    def startup_memory(self, config: EngineConfig) -> int:
        """Build a backend, and return the bytes that it keeps before there is a cache."""
        backends = []
        with subject_code(configuring=True):
            return memory_use(lambda: backends.append(self._subject.backend(config))).kept

    def _check(self, layer: Layer, placement: Placement) -> None:
        if layer.preset not in self._presets:  # the report would credit the wrong preset
            raise HarnessError(f"the case uses {layer.preset}, but is listed under {self._presets}: see `with_presets`")
        if placement.offset_bytes and self._gpu:
            self._gpu.require_free(placement.offset_bytes + GIB)

    def clean_up(self) -> bool:
        """Give the case's GPU memory back. Return False if the case killed the CUDA context."""
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            except RuntimeError:
                return False
        return True
