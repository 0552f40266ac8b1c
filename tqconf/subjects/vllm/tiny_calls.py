"""The program of `first_calls.py`: python -m tqconf.subjects.vllm.tiny_calls DEVICE [--with-vllm]

It names each library before it calls it, since a kernel may end the process.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl

from tqconf.subjects.first_calls import ABSENT, CALLING, WORKS

TOKENS, HEAD_DIM = 16, 128


@contextmanager
def _calling(library: str) -> Iterator[None]:
    print(f"\n{CALLING}{library}")
    try:
        yield
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{error.name}.".startswith("vllm.")
        print(ABSENT if is_absent else traceback.format_exc())


def _ones(device: str, *shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.float16).to(device)


def _expect(found: torch.Tensor, value: float) -> None:
    """Wait for the kernel, and check its result. Each call is chosen so that only the last rounding is inexact."""
    if not (error := (found.cpu().float() - value).abs().max()) <= 2**-9 * value:
        raise ValueError(f"a wrong result, which is {float(error):g} away from {value:g}")
    print(WORKS)


def _call_torch(device: str) -> None:
    ones = _ones(device, TOKENS, TOKENS)
    _expect(ones @ ones + ones, TOKENS + 1)  # cuBLAS, and a kernel of torch's own


def _call_triton(device: str) -> None:
    @triton.jit  # type: ignore[untyped-decorator]
    def add_one(numbers: tl.tensor) -> None:
        place = numbers + tl.program_id(0)
        tl.store(place, tl.load(place) + 1)

    numbers = _ones(device, TOKENS)
    add_one[(TOKENS,)](numbers)
    _expect(numbers, 2)


def _call_operations(device: str) -> None:
    import_module("vllm._custom_ops")  # which loads the library, whatever this build calls it
    if not hasattr(torch.ops._C, "rms_norm"):
        print(ABSENT)
        return
    normed = 0 * _ones(device, TOKENS, HEAD_DIM)
    torch.ops._C.rms_norm(normed, 3 * _ones(device, TOKENS, HEAD_DIM), _ones(device, HEAD_DIM), 1e-6)
    _expect(normed, 1)


def _call_flash_attention(attend: Callable[..., Any], version: int, device: str) -> None:
    ones = _ones(device, TOKENS, 2, HEAD_DIM)
    starts = torch.tensor([0, TOKENS], dtype=torch.int32).to(device)
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": TOKENS, "max_seqlen_k": TOKENS}
    _expect(attend(q=0 * ones, k=ones, v=ones, causal=True, fa_version=version, **lengths), 1)


def _call_vllm(device: str) -> None:
    with _calling("vLLM's compiled operations"):
        _call_operations(device)
    picked = None
    with _calling("vLLM's FlashAttention"):
        chooser = import_module("vllm.v1.attention.backends.fa_utils")
        if (picked := chooser.get_flash_attn_version()) is None:
            print(ABSENT)
        else:
            _call_flash_attention(chooser.flash_attn_varlen_func, picked, device)
    if picked not in (None, 2):  # a server with TurboQuant takes version 2, and only its control the picked one
        with _calling("vLLM's FlashAttention 2"):
            _call_flash_attention(chooser.flash_attn_varlen_func, 2, device)


def main(device: str, *, with_vllm: bool) -> None:
    with _calling("torch"):
        _call_torch(device)
    with _calling("Triton"):
        _call_triton(device)
    if with_vllm:
        _call_vllm(device)


if __name__ == "__main__":
    main(sys.argv[1], with_vllm="--with-vllm" in sys.argv[2:])
