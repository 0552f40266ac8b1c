"""vLLM's own CUDA platform on a machine with no GPU: real backend selection, config rules and number formats.

Only what would touch the driver is replaced. Tensors live on the CPU.
"""

import ctypes
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from tqconf.emulation.flash_attention import flash_attn_varlen_func
from tqconf.outcomes.errors import HarnessError

_OTHER_PROPERTIES = {"multi_processor_count": 82, "is_integrated": False}  # an RTX 3090's


class _EmptyExtensions(MetaPathFinder, Loader):
    """Import vLLM's compiled CUDA libraries as empty modules, since they cannot load without a driver."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith("vllm.") and "_C" in name.rpartition(".")[2]:
            spec = PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, ExtensionFileLoader):
                return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        pass


class _AbsentOperation:
    """An operation of those libraries. Layers may hold one and ask what it supports, but not run it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.default = self.out = self  # its overloads

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        if "support" in self._name:
            return False
        raise HarnessError(f"vLLM's compiled operation {self._name} cannot be emulated: run this build on a GPU")


class _AbsentOperations(type(torch.ops._C)):  # type: ignore[misc]
    def __getattr__(self, name: str) -> _AbsentOperation:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, operation := _AbsentOperation(name))
        return operation


def _copy_between_addresses(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, *options: Any) -> None:
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


def _remove_compiled_operations() -> None:
    register_fake = torch.library.register_fake

    def unless_absent(name: Any, *args: Any, **kwargs: Any) -> Any:
        return (lambda fake: fake) if str(name).startswith("_C::") else register_fake(name, *args, **kwargs)

    sys.meta_path.insert(0, _EmptyExtensions())
    torch.ops._C.__class__ = torch.ops._C_cache_ops.__class__ = _AbsentOperations
    torch.ops._C_cache_ops.swap_blocks_batch = _copy_between_addresses  # type: ignore[attr-defined]
    torch.library.register_fake = unless_absent


def _describe_gpu(arch: int, memory: int) -> None:
    major, minor = divmod(arch, 10)
    gpu = SimpleNamespace(
        name=f"emulated sm_{arch}", major=major, minor=minor, total_memory=memory, **_OTHER_PROPERTIES
    )
    answers = {"get_device_capability": (major, minor), "get_device_name": gpu.name, "get_device_properties": gpu}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda device=None, answer=answer: answer)
    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: 0


def emulate_gpu(arch: int, memory_bytes: int) -> None:
    _remove_compiled_operations()
    sys.modules["flashinfer"] = None  # type: ignore[assignment]  # it needs a driver; vLLM takes it for not installed
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    _describe_gpu(arch, memory_bytes)

    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class EmulatedCuda(NonNvmlCudaPlatform):  # type: ignore[misc]
        device_type = "cpu"
        dispatch_key = "CPU"

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

        @classmethod
        def device_count(cls) -> int:
            return 2

    platforms.current_platform.__class__ = EmulatedCuda  # the very object that modules may already hold

    from vllm import vllm_flash_attn

    vllm_flash_attn.flash_attn_varlen_func = flash_attn_varlen_func
    vllm_flash_attn.flash_attn_interface.flash_attn_varlen_func = flash_attn_varlen_func
