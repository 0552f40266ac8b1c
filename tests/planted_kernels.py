"""Subjects that end a case in each possible way."""

import os
import signal

from examples.torch_kernels import TorchKernels


class WrongSize(TorchKernels):
    def __init__(self, layer, device):
        super().__init__(layer, device)
        self.slot_bytes += 2 * (layer.preset == "k8v4")


class Refuses(TorchKernels):
    def __init__(self, layer, device):
        raise ValueError("not this one")


class Talkative(TorchKernels):
    def __init__(self, layer, device):
        raise RuntimeError(f"\x1b[31m``` <img src=x> | {os.environ['HF_TOKEN']} https://me:hunter2@example.org/x")


class LacksALibrary(TorchKernels):
    def __init__(self, layer, device):
        if layer.preset == "k8v4":
            import a_library_that_is_not_installed  # noqa: F401
        super().__init__(layer, device)


class Dies(TorchKernels):
    def __init__(self, layer, device):
        if layer.preset == "3bit_nc":
            os.kill(os.getpid(), int(os.environ.get("SIGNAL", signal.SIGKILL)))
        super().__init__(layer, device)


class InCudaCpp(TorchKernels):
    def decode(self, *arguments):
        raise RuntimeError("CUDA error: no CUDA-capable device is detected")
