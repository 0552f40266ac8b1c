"""Whichever vLLM `import vllm` finds: a release, a nightly, a fork or a patched tree.

The adapter finds features by looking for them, never by version. The modules that import vLLM at
the top are imported only once `startup` has put the platform and the plugins in place.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from tqconf.outcomes.blame import subject_code
from tqconf.spec.attention import Backend, EngineConfig, Kernels, Layer
from tqconf.spec.deployment import Deployment, EffectiveSettings
from tqconf.spec.planning import CachePlan, PlanRequest
from tqconf.spec.scheduling import DryRequest, DryRun
from tqconf.spec.target import Target
from tqconf.subjects.vllm.startup import start_like_a_server


class VllmSubject:
    presets = ()

    def __init__(self, target: Target) -> None:
        self._device = torch.device(target.device)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        self._plugins = start_like_a_server(target)

    def describe(self) -> dict[str, str]:
        import vllm

        from tqconf.subjects.vllm.installation import commit, edited_files

        build = {"version": vllm.__version__, "commit": commit(), "path": str(Path(vllm.__file__).parent)}
        return build | {"edited files": edited_files()} | self._plugins.describe()

    def kernels(self, layer: Layer) -> Kernels:
        self._plugins.check_server_starts()
        from tqconf.subjects.vllm.attention import VllmKernels

        return VllmKernels(layer, self._device)

    def backend(self, config: EngineConfig) -> Backend:
        self._plugins.check_server_starts()
        from tqconf.subjects.vllm.attention import VllmBackend

        return VllmBackend(config, self._device)

    def plan_cache(self, request: PlanRequest) -> CachePlan:
        self._plugins.check_server_starts()
        from tqconf.subjects.vllm.planner import plan_cache

        return plan_cache(request)

    def settings_of(self, deployment: Deployment) -> EffectiveSettings:
        self._plugins.check_server_starts()
        from tqconf.subjects.vllm.deployment import settings_of

        with subject_code(configuring=True):
            return settings_of(deployment)

    def dry_run(self, engine: PlanRequest, requests: Sequence[DryRequest], seed: int) -> DryRun:
        self._plugins.check_server_starts()
        from tqconf.subjects.vllm.dry_run import dry_run

        return dry_run(engine, requests, seed)

    def cache_flag_choices(self) -> list[tuple[str, object]]:
        from tqconf.subjects.vllm.config import cache_flag_choices

        return cache_flag_choices()
