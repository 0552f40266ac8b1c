"""The bench for a subject whose layout is its own. Its kernels bring a `RowFormat`, by which they are judged."""

from collections.abc import Iterator
from functools import cached_property

from torch import Tensor

from reference_kernels.codecs import Codec, RowFormat
from reference_kernels.formats import FP16_MAX
from tqconf.checks.attention import Expectation, expect
from tqconf.checks.distortion import assert_distortion
from tqconf.checks.rows import assert_no_stub, assert_rows
from tqconf.drivers.bench import Bench
from tqconf.outcomes import HarnessError
from tqconf.subjects.api import Layer


class RowBench(Bench):
    @cached_property
    def rows(self) -> RowFormat:
        fmt = getattr(self.kernels, "format", None)
        if not isinstance(fmt, RowFormat) or fmt.size != self.kernels.slot_bytes:
            raise HarnessError("kernels that have `presets` need a `format`: a RowFormat whose size is `slot_bytes`")
        return fmt

    def encode(self, keys: Tensor, values: Tensor) -> Tensor:
        return self.rows.encode(keys, values)

    def expect(self, queries: Tensor, context: Tensor, layer: Layer | None = None) -> Expectation:
        return expect(queries, *self.rows.decode(context), layer or self.layer, self.rows)

    def storable(self, x: Tensor) -> Tensor:
        """These formats keep a length in float16, and define nothing beyond it."""
        return x * min(FP16_MAX / 2 / float(x.double().norm(dim=-1).max()), 1)

    def assert_stored(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for half in self._halves(slots, keys, values):
            assert_rows(*half)

    def assert_distortion(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for what, rows, x, codec in self._halves(slots, keys, values):
            assert_no_stub(what, rows, codec.encode(x.double()))
            name = f"{what} distortion of {codec}"
            assert_distortion(name, codec.decode(rows), x, codec.distortion, "too-lossy")

    def _halves(self, slots: Tensor, keys: Tensor, values: Tensor) -> Iterator[tuple[str, Tensor, Tensor, Codec]]:
        codecs = self.rows.keys, self.rows.values
        return zip(("key", "value"), self.rows.rows(slots), (keys, values), codecs, strict=True)
