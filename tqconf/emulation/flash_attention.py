"""FlashAttention 2's variable-length forward pass, for backends that call it in their prefill."""

import math
from typing import Any

import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.oracle import Scoring
from tqconf.emulation.graph import launch
from tqconf.outcomes.errors import HarnessError, Violation

_WITHOUT_EFFECT = ("fa_version", "num_splits", "deterministic", "scheduler_metadata")


def _forward(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], longest: int, causal: bool, scoring: Scoring
) -> None:
    """Attend as the kernel does: it reads the lengths when it runs, and covers `longest` queries in tiles of 64."""
    q_starts, k_starts = (x.tolist() for x in starts)
    if q_starts[-1] > len(q) or k_starts[-1] > len(k):
        raise Violation("out-of-bounds", "FlashAttention was given lengths beyond the end of its tensors")
    out.fill_(torch.nan)
    for i in range(len(q_starts) - 1):
        queries, context = slice(*q_starts[i : i + 2]), slice(*k_starts[i : i + 2])
        blind = max(len(q[queries]) - len(k[context]), 0) if causal else 0
        out[queries][:blind] = 0
        rows, target = q[queries][blind:], out[queries][blind:]
        if len(rows) and len(k[context]):
            parts = [rows] if causal else rows.split(1)
            target[:] = torch.cat([oracle.attention(part, k[context], v[context], scoring) for part in parts])
        out[queries][math.ceil(longest / 64) * 64 :] = torch.nan


def _check_arguments(q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor) -> None:
    """Refuse what the real function refuses, so that the subject is blamed and not its stand-in."""
    if q.shape[-1] > 256:
        raise Violation("crash", "FlashAttention forward only supports head dimension at most 256")
    if not q.dtype == k.dtype == v.dtype or q.dtype == torch.float32:
        raise Violation("crash", "FlashAttention needs query, key and value in one 16-bit type")
    is_alike = q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2]
    if not is_alike or not k.shape[1] or q.shape[1] % k.shape[1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (q, k, v))
        raise Violation("crash", f"FlashAttention was given a query, key and value that do not fit: {shapes}")
    if not q_starts.dtype == k_starts.dtype == torch.int32 or q_starts.shape != k_starts.shape:
        raise Violation("crash", "FlashAttention needs as many query offsets as key offsets, all in int32")


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> Tensor:
    for name, value in others.items():
        if value is not None and value is not False and name not in _WITHOUT_EFFECT:
            raise HarnessError(f"FlashAttention's {name} cannot be emulated: run this build on a GPU")
    _check_arguments(q, k, v, cu_seqlens_q, cu_seqlens_k)
    scoring = Scoring(
        scale=q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        soft_cap=softcap,
        alibi_slopes=None if alibi_slopes is None else tuple(alibi_slopes.tolist()),
        window=window_size[0] + 1 if window_size and window_size[0] >= 0 else None,
    )
    out = q.new_empty(q.shape) if out is None else out
    launch(_forward, out, q, k, v, [cu_seqlens_q, cu_seqlens_k], max_seqlen_q, causal, scoring)
    return out
