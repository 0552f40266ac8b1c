"""Judge a subject's own layout by its codecs. Nothing here knows a row's fields."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from reference_kernels.codecs import Codec, RowFormat
from reference_kernels.formats import FP16_MAX
from tqconf.attention.checks.distortion import assert_distortion
from tqconf.attention.checks.output import Expectation, expect
from tqconf.attention.checks.slots import HALF_TINIEST, HALF_ULP
from tqconf.core.errors import Violation
from tqconf.core.measurements import assert_at_most, assert_within
from tqconf.spec.attention import Layer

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
        """Check that the rows have the oracle's error, and its typical length, which shows a wrong scale sooner."""
        for what, x, stored, codec in self._decoded(slots, keys, values):
            best = codec.decode(codec.encode(x))
            rounding = HALF_ULP * x.norm(dim=-1) + HALF_TINIEST
            squares = (stored - x).square().sum(-1)
            allowed = (best - x).square().sum(-1) + rounding.square()
            worst = float((squares / allowed).max())
            assert_at_most(f"a {what}'s squared error over the oracle's", worst, 1 + EXCESS_OF_ONE, "wrong-bytes")
            total = float(squares.sum() / allowed.sum())
            assert_at_most(f"all {what}s' squared error over the oracle's", total, 1 + EXCESS_OF_ALL, "wrong-bytes")
            length = float((stored.norm(dim=-1) / best.norm(dim=-1)).nanmedian())
            assert_within(f"a typical {what}'s length over the oracle's", length, 1, HALF_ULP, "wrong-bytes")

    def assert_distortion(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for what, x, stored, codec in self._decoded(slots, keys, values):
            assert_distortion(f"{what} distortion of {codec}", stored, x, codec.distortion, "too-lossy")

    def _decoded(self, slots: Tensor, keys: Tensor, values: Tensor) -> Iterator[tuple[str, Tensor, Tensor, Codec]]:
        """Yield the keys and then the values, exact and as stored. Fail if most of a row's bytes never change."""
        halves = [("key", keys.double(), self.rows.keys), ("value", values.double(), self.rows.values)]
        for (what, x, codec), rows in zip(halves, self.rows.rows(slots), strict=True):
            found, expected = (int((data != data[0, 0]).flatten(0, 1).any(0).sum()) for data in (rows, codec.encode(x)))
            if found < expected / 2:
                message = f"the encoder is a stub: only {found} of a {what}'s {expected} bytes depend on what is stored"
                raise Violation("stub-encoder", message)
            yield what, x, codec.decode(rows), codec
