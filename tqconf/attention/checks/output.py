"""Is this attention output right, up to rounding?

There is no fixed tolerance. `expect` works out how far rounding alone moves each output row, so one
rule fits flat and peaked softmax, tiny and huge inputs, float16 and bfloat16.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.codecs import RowFormat
from tqconf.outcomes.measurements import assert_at_most
from tqconf.spec.attention import Layer

# Levels may be off by this share of a key's size, root mean square: a table of four digits is 3e-5 off,
# and vLLM's solver, which stops after 200 rounds, 2e-4.
CODEBOOK_ERROR = 2.5e-4


def unit_roundoff(dtype: torch.dtype) -> float:
    """Return the largest relative error of one rounding. The typical one is 0.4 of it."""
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Expectation:
    output: Tensor  # [tokens, heads, head_size]
    noise: Tensor  # [tokens, heads]: the size of the error that rounding may leave in each row


def expect(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layer: Layer,
    rows: RowFormat | None = None,
    positions: Tensor | None = None,
    common: Tensor | None = None,
) -> Expectation:
    """Return the oracle's output, and the first-order effect on it of rounding each of these to the layer's dtype.

    - Queries and keys. With relative errors e in their elements, score i moves by e |q| |k_i| scale / sqrt(D),
      and that moves the output o by as much times p_i (v_i - o).
    - Weights and values: u p_i v_i for each token.
    - The output: u o, and no less than half a subnormal step in each element.

    The errors are independent, so they add in squares. A format of `rows` may state coarser roundings of its own.
    Elements that are `common` to all keys move all scores alike, which changes nothing.
    """
    weights = oracle.attention_weights(queries, keys, layer.scoring, positions)
    keys, values = (oracle.per_query_head(x, layer.query_heads) for x in (keys, values))
    output = torch.einsum("qhk,khd->qhd", weights, values)

    u = unit_roundoff(layer.dtype)
    if rows:
        element_error = u + CODEBOOK_ERROR + rows.score_roundoff
        value_error = u + CODEBOOK_ERROR + rows.value_roundoff
    else:
        element_error = u if layer.format.fp8_keys else u + CODEBOOK_ERROR
        value_error = u
    queries = queries if common is None else queries * ~common
    q2, k2, v2, o2 = (x.double().square().sum(-1) for x in (queries, keys, values, output))
    score_shift2 = (element_error * layer.scoring.scale) ** 2 * q2[..., None] * k2.T / layer.head_size
    distance2 = (v2.T - 2 * torch.einsum("qhd,khd->qhk", output, values) + o2[..., None]).clamp(min=0)
    noise2 = (weights.square() * (score_shift2 * distance2 + value_error**2 * v2.T)).sum(-1)
    noise2 += u**2 * (o2 + layer.head_size * torch.finfo(layer.dtype).smallest_normal ** 2)
    return Expectation(output, noise2.sqrt())


def _allowance(rows: int) -> float:
    """Return how many times its noise a group of rows may be off.

    Noise counts each rounding at its worst, and a kernel that rounds three times has 0.7 of it. The first term
    is twice that; the second covers chance, which is largest for one row, where it makes eight deviations.
    """
    return 1.5 + 4.5 / math.sqrt(rows)


@dataclass(frozen=True)
class Deviation:
    """A relative L2 error, and the most that rounding explains."""

    error: float
    limit: float

    @property
    def excess(self) -> float:
        return self.error / self.limit

    @property
    def acceptable(self) -> bool:
        return self.error <= self.limit

    def check(self, symptom: str = "mismatch", hint: str = "") -> None:
        if symptom == "mismatch" and not math.isfinite(self.error):
            symptom = "non-finite"
            hint = "; ".join(filter(None, [hint, "NaN comes from an unused slot, or an unwritten output"]))
        assert_at_most("error", self.error, self.limit, symptom, hint)


def deviation(output: Tensor, expected: Expectation) -> Deviation:
    """Compare an output with the oracle's: as a whole, then by its worst row, so that one wrong head cannot hide."""
    errors = (output.double() - expected.output).norm(dim=-1).nan_to_num(math.inf, math.inf).flatten()
    sizes = expected.output.norm(dim=-1).flatten().clamp(min=1e-30)
    noise = expected.noise.flatten()

    def of(rows: slice) -> Deviation:
        error, size, rounding = (float(x[rows].norm()) for x in (errors, sizes, noise))
        return Deviation(error / size, _allowance(len(errors[rows])) * rounding / size)

    worst = int((errors / noise).argmax())
    whole, row = of(slice(None)), of(slice(worst, worst + 1))
    return row if whole.acceptable and row.excess > whole.excess else whole
