"""Subjects that end a case in each possible way."""

import ctypes
import os
import signal
import sys
import time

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
            whom = os.getppid() if os.environ.get("WHOM") == "run" else os.getpid()
            os.kill(whom, int(os.environ.get("SIGNAL", signal.SIGKILL)))
            signal.pause()
        super().__init__(layer, device)


class EndsTheRunTwice(TorchKernels):
    def __init__(self, layer, device):
        if layer.preset == "3bit_nc":
            for _ in range(2):
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(0.5)
        super().__init__(layer, device)


def segfault():
    ctypes.string_at(0)


def hang_in_native_code():
    """Keep the interpreter's lock and block signals, so that nothing in Python can step in."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGALRM})
    ctypes.PyDLL(None).sleep(600)


class EndsItsProcess(TorchKernels):
    def __init__(self, layer, device):
        endings = {"k8v4": segfault, "4bit_nc": hang_in_native_code, "k3v4_nc": lambda: os._exit(0)}
        endings.get(layer.preset, lambda: None)()
        super().__init__(layer, device)


class Raises(TorchKernels):
    """Each of these is its own fault, whatever the words."""

    def __init__(self, layer, device):
        if layer.preset == "k8v4":
            sys.exit(0)
        if layer.preset == "4bit_nc":
            layer.window.bit_length()
        if layer.preset == "k3v4_nc":
            raise RuntimeError("my table is out of memory, says the NVIDIA driver")
        super().__init__(layer, device)


class MeetsAnOldDriver(TorchKernels):
    """Only the first error is the machine's."""

    def __init__(self, layer, device):
        if layer.preset == "k8v4":
            raise RuntimeError("CUDA error: the provided PTX was compiled with an unsupported toolchain.")
        if layer.preset == "4bit_nc":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        super().__init__(layer, device)


class AllNan(TorchKernels):
    def decode(self, queries, cache, block_table, lengths, out):
        out.fill_(float("nan"))


class Prints(TorchKernels):
    def __init__(self, layer, device):
        print("Authorization: Bearer PLANTED-1")
        print({"api_key": "PLANTED-2"}, file=sys.stderr)
        raise RuntimeError("x" * 222 + os.environ["MY_TOKEN"] + "y" * 600)


class InCudaCpp(TorchKernels):
    def decode(self, *arguments):
        raise RuntimeError("CUDA error: no CUDA-capable device is detected")
