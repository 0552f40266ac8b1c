"""The dry worker, made to serve: vLLM's own runner, sampler and drafter, around a symbolic model."""

from typing import Any

import triton
from vllm.model_executor.model_loader import register_model_loader
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import utils

from tqconf.emulation.interpreter import stop_checking_bounds
from tqconf.outcomes.blame import subject_code
from tqconf.subjects.vllm.dry_worker import DryWorker, ShapesOnly, UntouchedMemory
from tqconf.subjects.vllm.symbolic.model import SymbolicModel

LOAD_FORMAT = "tqconf-symbolic"


@register_model_loader(LOAD_FORMAT)
class _Symbolic(ShapesOnly):
    def load_model(self, vllm_config: Any, model_config: Any, **options: Any) -> Any:
        model = super().load_model(vllm_config, model_config, **options)
        symbolic = SymbolicModel(model, model_config)
        model.forward, model.compute_logits = symbolic.forward, symbolic.compute_logits
        model.do_not_compile = True
        return model


class _WholePages:
    """The kernel that zeroes new blocks, with one program for each page. The interpreter is slow to start a program."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        def launch(*args: Any, BLOCK_SIZE: int) -> None:
            self._kernel[grid[0], grid[1], 1](*args, BLOCK_SIZE=triton.next_power_of_2(BLOCK_SIZE * grid[2]))

        return launch if len(grid) == 3 else self._kernel[grid]


class SymbolicWorker(DryWorker):
    """An exception that is the emulation's own ends the server as a HarnessError, so that the build is not blamed."""

    def init_device(self) -> None:
        UntouchedMemory().__enter__()  # type: ignore[no-untyped-call]  # for as long as this process lives
        stop_checking_bounds()
        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel, so vLLM's PyTorch code does it
        if hasattr(utils, "_zero_kv_blocks_kernel"):
            utils._zero_kv_blocks_kernel = _WholePages(utils._zero_kv_blocks_kernel)
        super().init_device()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with subject_code():
            return super().execute_model(*args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with subject_code():
            return super().sample_tokens(*args, **kwargs)
