"""`python -m tqconf.subjects.vllm.symbolic ARCH serve CANARY FLAG...`, in place of `vllm serve CANARY FLAG...`."""

import os
import sys

from tqconf.spec.target import Target
from tqconf.subjects import prepare_process


def main() -> None:
    target = Target("vllm", int(sys.argv.pop(1)), gpu=None)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that the engine core inherits the emulated GPU
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # helpers that vLLM compiles run as plain PyTorch
    prepare_process(target, compile_only=True)
    from tqconf.emulation.native import launching
    from tqconf.subjects.vllm.platform import emulate_gpu

    launching.install()
    emulate_gpu(target.arch, target.memory_bytes)
    from vllm.entrypoints.cli.main import main as vllm

    from tqconf.subjects.vllm.absent_flashinfer import offer_flashinfer
    from tqconf.subjects.vllm.symbolic import worker

    if any(word.startswith(("fp8", "nvfp4", "FLASHINFER")) for word in sys.argv):
        offer_flashinfer()
    sys.argv += ["--worker-cls", f"{worker.__name__}.SymbolicWorker", "--load-format", worker.LOAD_FORMAT]
    vllm()


if __name__ == "__main__":
    main()
