"""A vLLM worker that builds the real model and runner and allocates the real cache, but has no weights and no GPU.

It changes the process for good, so it lives in the child process.
"""

import mmap
import re
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu_worker import Worker

from tqconf.outcomes.blame import subject_code
from tqconf.spec.planning import PLANNED_BYTES
from tqconf.subjects.vllm.config import runner_module

LOAD_FORMAT = "tqconf-shapes"
LARGE = 2**24
MAP_NORESERVE = 0x4000  # so that a cache may be larger than the host's memory


def _quantizing_only_the_cache(checkpoint_format: Any) -> AbstractContextManager[object]:
    """Leave a quantized checkpoint its say over the attention layers. Its other layers need compiled kernels."""
    if checkpoint_format is None:
        return nullcontext()
    own_method = type(checkpoint_format).get_quant_method

    def method(config: Any, layer: Any, prefix: str) -> Any:
        if isinstance(layer, AttentionLayerBase):
            return own_method(config, layer, prefix)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    return patch.object(type(checkpoint_format), "get_quant_method", method)


@register_model_loader(LOAD_FORMAT)
class ShapesOnly(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        pass

    def load_model(self, vllm_config: Any, model_config: Any, **options: Any) -> Any:
        plain_weights = _quantizing_only_the_cache(vllm_config.quant_config)
        with set_default_torch_dtype(model_config.dtype), torch.device("meta"), plain_weights:
            return initialize_model(vllm_config=vllm_config, model_config=model_config, **options).eval()


class UntouchedMemory(TorchFunctionMode):
    """A mode that pins nothing and zeroes no large buffer, so that a cache of gigabytes costs only address space."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.zeros and (shape := torch.empty(*args, **kwargs | {"device": "meta"})).numel() > LARGE:
            if str(kwargs.get("device") or torch.get_default_device()) == "meta":
                return shape
            memory = mmap.mmap(-1, shape.nbytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
            return torch.frombuffer(memory, dtype=shape.dtype).view(shape.shape)
        return func(*args, **kwargs)


class _Inert:
    """A stand-in for a stream or an event, on which anything can be called. All work is done by then."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> "type[_Inert]":
        return _Inert

    def elapsed_time(self, later: "_Inert") -> float:
        return 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def _remove_the_gpu() -> None:
    names = ["Stream", "Event", "stream", "current_stream", "set_stream", "synchronize"]
    names += ["graph_pool_handle", "reset_peak_memory_stats"]
    for module in (torch, torch.cuda, torch.accelerator):
        for name in names:
            if hasattr(module, name):
                setattr(module, name, _Inert)
    torch.cuda.max_memory_allocated = lambda device=None: 0
    type(current_platform).graph_pool_handle = _Inert
    buffer_utils.is_uva_available = lambda: True
    torch.ops._C.get_cuda_view_from_cpu_tensor = lambda tensor: tensor  # type: ignore[attr-defined]


def _be_rank_zero(tensor_parallel: int) -> None:
    for name in list(vars(parallel_state)):
        if re.fullmatch(r"_(WORLD|[A-Z]{1,2}P)", name):
            size = tensor_parallel if name in ("_WORLD", "_TP", "_EP") else 1
            group = MagicMock(world_size=size, rank=0, rank_in_group=0, ranks=list(range(size)))
            group.is_first_rank = group.is_last_rank = True
            group.device_group.size.return_value = size
            group.device_group.rank.return_value = 0
            setattr(parallel_state, name, group)


class DryWorker(Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        _remove_the_gpu()
        _be_rank_zero(self.vllm_config.parallel_config.tensor_parallel_size)
        self.device = torch.device("cpu")
        workspace.reset_workspace_manager()
        workspace.init_workspace_manager(self.device)
        self.model_runner = runner_module(self.vllm_config).GPUModelRunner(self.vllm_config, self.device)

    def load_model(self, **_: Any) -> None:
        """Build the model. Each layer picks its backend here, which is a build's last chance to refuse it."""
        with subject_code(configuring=True), set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or PLANNED_BYTES

    def disable_extensible_kv_cache(self) -> None:
        self.cache_config.enable_extensible_kv_cache = False

    def compile_or_warm_up_model(self) -> Any:
        return SimpleNamespace(language_model=0.0, encoder=0.0)

    def shutdown(self) -> None:
        pass
