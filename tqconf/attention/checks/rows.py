"""Judge a subject's own layout by its codecs, or by its size where it has none. Nothing here knows a row's fields."""

from dataclasses import dataclass

from torch import Tensor

from reference_kernels.codecs import Codec, RowFormat
from reference_kernels.formats import FP16_MAX
from tqconf.attention.checks.distortion import assert_distortion
from tqconf.attention.checks.output import Expectation, expect
from tqconf.attention.checks.slots import HALF_TINIEST, HALF_ULP
from tqconf.outcomes.errors import Violation
from tqconf.outcomes.measurements import assert_at_most, assert_within
from tqconf.spec.attention import Layer, RowType

# A code within rounding of a threshold may go either way at next to no cost. Thresholds that are all a hundredth of a
# deviation off add 1% to a 4-bit row's error.
EXCESS_OF_ONE, EXCESS_OF_ALL = 0.05, 0.005


@dataclass(frozen=True)
class OwnRows:
    """The `CacheFormat` of a subject that brings a `RowFormat`."""

    rows: RowFormat

    def encode(self, keys: Tensor, values: Tensor) -> Tensor:
        return self.rows.encode(keys, values)

    def expect(self, queries: Tensor, slots: Tensor, layer: Layer) -> Expectation:
        return expect(queries, *self.rows.decode(slots), layer, self.rows)

    def storable(self, x: Tensor) -> Tensor:
        return x * min(FP16_MAX / 2 / float(x.double().norm(dim=-1).max()), 1)  # a row keeps its norm in float16

    def assert_stored(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        key_rows, value_rows = self.rows.rows(slots)
        assert_rows_stored("key", key_rows, keys, self.rows.keys)
        assert_rows_stored("value", value_rows, values, self.rows.values)

    def assert_distortion(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        halves = [("key", keys.double(), self.rows.keys), ("value", values.double(), self.rows.values)]
        for (what, x, codec), rows in zip(halves, self.rows.rows(slots), strict=True):
            stored = _decoded(what, rows, x, codec)
            assert_distortion(f"{what} distortion of {codec}", stored, x, codec.distortion, "too-lossy")


def assert_rows_stored(what: str, rows: Tensor, x: Tensor, codec: Codec) -> None:
    """Check that the rows have the oracle's error, and its typical length, which shows a wrong scale sooner."""
    x = x.double()
    stored, best = _decoded(what, rows, x, codec), codec.decode(codec.encode(x))
    rounding = HALF_ULP * x.norm(dim=-1) + HALF_TINIEST
    squares = (stored - x).square().sum(-1)
    allowed = (best - x).square().sum(-1) + rounding.square()
    worst = float((squares / allowed).max())
    assert_at_most(f"a {what}'s squared error over the oracle's", worst, 1 + EXCESS_OF_ONE, "wrong-bytes")
    total = float(squares.sum() / allowed.sum())
    assert_at_most(f"all {what}s' squared error over the oracle's", total, 1 + EXCESS_OF_ALL, "wrong-bytes")
    length = float((stored.norm(dim=-1) / best.norm(dim=-1)).nanmedian())
    assert_within(f"a typical {what}'s length over the oracle's", length, 1, HALF_ULP, "wrong-bytes")


def _decoded(what: str, rows: Tensor, x: Tensor, codec: Codec) -> Tensor:
    """Return what the rows stand for. Fail if most of a row's bytes never change."""
    found, expected = (int((data != data[0, 0]).flatten(0, 1).any(0).sum()) for data in (rows, codec.encode(x)))
    if found < expected / 2:
        message = f"the encoder is a stub: only {found} of a {what}'s {expected} bytes depend on what is stored"
        raise Violation("stub-encoder", message)
    return codec.decode(rows)


def assert_fits_its_bits(what: str, read: Tensor, x: Tensor, type: RowType) -> None:
    """Check Gaussian vectors that were read back from an unknown layout against what its size lets one expect.

    A scalar quantizer of b bits loses 2.72 / 4^b of their energy (Panter and Dite, 1951). A type may spend one bit
    for each element on scales, as q4_1 does. None must beat an 8-bit float, which loses 0.0007, and a sign alone loses
    0.4. Quantizing shrinks a vector by at most the share that it loses. Both means get five standard errors, and one
    vector may lose four times as much as the mean.
    """
    bits = 8 * type.size / x.shape[-1]
    most = min(max(2.72 / 4 ** (bits - 1), 0.001), 0.5)
    read, x = read.double(), x.double()
    losses = (read - x).square().sum(-1) / x.square().sum(-1)
    what = f"{type.name} {what}s, as attention reads them back,"
    hint = f"they have {bits:.3g} bits for each element"
    assert_at_most(f"distortion of {what}", float(losses.mean()), most * (1 + 15 / x.numel() ** 0.5), "too-lossy", hint)
    assert_at_most(f"worst distortion of {what}", float(losses.max()), min(4 * most, 0.9), "too-lossy", hint)
    gain = float(((read * x).sum(-1) / x.square().sum(-1)).mean())
    assert_within(f"gain of {what}", gain, 1, most + 5 * (most / x.numel()) ** 0.5)
