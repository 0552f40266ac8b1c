"""vLLM's GPU worker with a cache of a given size, which still is the extensible cache that users get by default.

Each flag that sets the size turns that cache off. And vLLM's own measure of free memory would give a canary gigabytes,
or nothing at all while other servers boot on the same GPU.
"""

import os
from typing import Any
from unittest.mock import patch

from vllm.v1.worker.gpu_worker import Worker


class SmallCacheWorker(Worker):  # type: ignore[misc]
    def determine_available_memory(self) -> Any:
        with patch.object(self.cache_config, "kv_cache_memory_bytes", int(os.environ["TQCONF_CACHE_BYTES"])):
            return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        self.requested_memory = self.init_snapshot.free_memory  # so that its neighbours cannot leave it nothing
        result = super().compile_or_warm_up_model()
        return result._replace(num_kv_blocks=None) if hasattr(result, "num_kv_blocks") else result
