"""The dry worker, made to serve: vLLM's own runner, sampler and drafter, around a symbolic model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.model_executor.model_loader import register_model_loader
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import utils

from tqconf.emulation.interpreter import stop_checking_bounds
from tqconf.outcomes.blame import subject_code
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.subjects.vllm.dry_worker import DryWorker, ShapesOnly, UntouchedMemory
from tqconf.subjects.vllm.symbolic.model import SymbolicModel

LOAD_FORMAT = "tqconf-symbolic"
USUAL_TILE, WIDE_TILE = 1024, 8192
_TILING_FUNCTIONS = [  # each has the usual size as a constant of its code
    ("sample.gumbel", "gumbel_sample"),
    ("sample.min_p", "apply_min_p"),
    ("sample.logprob", "compute_token_logprobs"),
    ("spec_decode.rejection_sampler_utils", "rejection_sample"),
]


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
        def launch(*args: Any, BLOCK_SIZE: int, **_: Any) -> None:
            if len(grid) == 3:  # blocks, layers and parts of a page. Any other is left out: symbols need no zeroes.
                self._kernel[grid[0], grid[1], 1](*args, BLOCK_SIZE=triton.next_power_of_2(BLOCK_SIZE * grid[2]))

        return launch


def _widen_tiles() -> None:
    """Cut the vocabulary into 3 tiles, not 24, and a recurrent state into 2. Their size is only a matter of speed."""
    if copying := sys.modules.get("vllm.v1.worker.mamba_utils"):
        vars(copying)["_TEMPORAL_TILES"] = 2
    for module, name in _TILING_FUNCTIONS:
        if function := getattr(sys.modules.get(f"vllm.v1.worker.gpu.{module}"), name, None):
            code = function.__code__
            constants = tuple(WIDE_TILE if type(one) is int and one == USUAL_TILE else one for one in code.co_consts)
            function.__code__ = code.replace(co_consts=constants)


@contextmanager
def _step() -> Iterator[None]:
    """End the server with a HarnessError if the emulation is at fault, so that its log does not blame the build."""
    try:
        with subject_code():
            yield
    except Violation as failure:
        if "CUDA" in failure.message:
            raise HarnessError(f"it needs a real GPU: {failure}") from failure
        raise


class SymbolicWorker(DryWorker):
    def init_device(self) -> None:
        UntouchedMemory().__enter__()  # type: ignore[no-untyped-call]  # for as long as this process lives
        stop_checking_bounds()
        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel, so vLLM's PyTorch code does it
        CUDAGraphWrapper.__call__ = lambda wrapper, *args, **kwargs: wrapper.runnable(*args, **kwargs)
        if hasattr(utils, "_zero_kv_blocks_kernel"):
            utils._zero_kv_blocks_kernel = _WholePages(utils._zero_kv_blocks_kernel)
        super().init_device()
        _widen_tiles()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with _step():
            return super().execute_model(*args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with _step():
            return super().sample_tokens(*args, **kwargs)
