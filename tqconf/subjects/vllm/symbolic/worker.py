"""The dry worker, made to serve: vLLM's own runner, sampler and drafter, around a symbolic model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.model_executor.model_loader import register_model_loader
from vllm.v1.sample.ops import topk_topp_sampler

from tqconf.outcomes.blame import subject_code
from tqconf.outcomes.errors import HarnessError, Violation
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
        CUDAGraphWrapper.__call__ = lambda wrapper, *args, **kwargs: wrapper.runnable(*args, **kwargs)
        topk_topp_sampler.HAS_TRITON = False  # that kernel's programs wait for each other, so PyTorch code stands in
        super().init_device()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with _step():
            return super().execute_model(*args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with _step():
            return super().sample_tokens(*args, **kwargs)
