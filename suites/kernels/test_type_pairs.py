"""Every cache type of a subject that lets keys and values each have their own, and every pair of them.

Where the suite knows a type's layout, the oracle says what a row stands for. Where it does not, attention itself reads
the rows back, and those must be close to what was stored.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from reference_kernels.codecs import RowFormat
from reference_kernels.ggml import BLOCK, Float
from tqconf.attention.checks.output import deviation, expect
from tqconf.attention.checks.rows import assert_fits_its_bits, assert_rows_stored
from tqconf.attention.checks.slots import HALF_TINIEST
from tqconf.attention.device import calling_subject
from tqconf.attention.drivers import Drivers
from tqconf.outcomes.errors import NotApplicable
from tqconf.outcomes.measurements import assert_at_most, note
from tqconf.plugin.markers import for_each, requirement
from tqconf.spec.attention import Declined, Layer, PairKernels

HEAD_SIZES = (128, 256)
QUERY_COUNTS = (1, 4, 72)  # backends have other kernels for a decode step, a verify step and a prompt
TOKENS = 72
KEYS = 19  # distinct ones, since reading a key back takes a query for each of its elements
CELLS = 600  # that the tokens are spread over: enough for a backend to split the context


class StoredTokens:
    """Gaussian tokens that the subject has stored. The key after the distinct ones is zero."""

    def __init__(self, drivers: Drivers, preset: str, head_size: int, sizes: tuple[float, ...] = (1,)) -> None:
        self.layer = Layer(preset, head_size, query_heads=4, kv_heads=2, page_size=1)
        self.driver = drivers.kernels(self.layer)
        self.kernels = cast(PairKernels, self.driver.kernels)
        self.key_type, self.value_type = self.kernels.row_types
        size = torch.tensor(sizes, dtype=self.layer.dtype)[torch.arange(TOKENS) % len(sizes), None, None]
        self.keys = self.driver.inputs.vectors(TOKENS) * size
        self.values = self.driver.inputs.vectors(TOKENS) * size
        self.keys[KEYS] = 0
        self.slots = self.driver.store(self.keys, self.values, padding=3)
        self.key_rows = self.slots[..., : self.key_type.size]
        self.value_rows = self.slots[..., self.key_type.size :]
        unknown = dict.fromkeys(type.name for type in self.kernels.row_types if not type.codec)
        if unknown:
            note("judged without a layout", ", ".join(unknown))

    def attend(self, queries: Tensor, cache: Tensor, cells: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the subject's attention of query i over the first `lengths[i]` of `cells[i]`, or over all of them."""
        lengths = torch.full((len(cells),), cells.shape[1]) if lengths is None else lengths
        out = torch.full(queries.shape, torch.nan)
        with calling_subject(self.driver.device):
            self.kernels.decode(queries, cache[:, None], cells, lengths, out)
        return out.double()

    def read_values(self) -> Tensor:
        """Return the values as the subject reads them. Attention over one token gives that token's value."""
        queries = torch.zeros(TOKENS, self.layer.kv_heads, self.layer.head_size)
        return self.attend(queries, self.slots, torch.arange(TOKENS)[:, None])

    def read_keys(self) -> Tensor:
        """Return the distinct keys as the subject reads them.

        A one-hot query scores one element of a key. Beside the zero key, the output lies between the two tokens'
        values, and the odds of where it lies are that score's exponential.
        """
        size = self.layer.head_size
        gains = 0.5 / self.keys[:KEYS].float().std(-1)[:, None, :, None]  # so that no weight is close to 0 or 1
        queries = torch.eye(size)[:, None] * gains / self.layer.scoring.scale  # [key, element, head, head_size]
        cells = torch.tensor([[key, KEYS] for key in range(KEYS)]).repeat_interleave(size, 0)
        outputs = self.attend(queries.flatten(0, 1), self.slots, cells).view(queries.shape)
        values = self.read_values()
        spans = (values[:KEYS] - values[KEYS])[:, None]
        weights = ((outputs - values[KEYS]) * spans).sum(-1) / spans.square().sum(-1)
        return (weights.logit(eps=1e-9) / gains[..., 0]).transpose(1, 2)

    def checked_values(self) -> Tensor:
        values = self.read_values()
        assert_fits_its_bits("value", values, self.values, self.value_type)
        return values

    def checked_keys(self) -> Tensor:
        keys = self.read_keys()
        assert_fits_its_bits("key", keys, self.keys[:KEYS], self.key_type)
        return keys

    def context(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return slots, and the keys and values that they stand for. The oracle writes the layouts that it knows."""
        if codec := self.value_type.codec:
            value_rows = codec.encode(self.values.double())
            values = codec.decode(value_rows)
        else:
            value_rows, values = self.value_rows, self.checked_values()
        if codec := self.key_type.codec:
            key_rows = codec.encode(self.keys.double())
            keys = codec.decode(key_rows)
        else:
            repeated = torch.arange(TOKENS) % KEYS
            key_rows, keys = self.key_rows[repeated], self.checked_keys()[repeated]
        return torch.cat([key_rows, value_rows], -1), keys, values

    def assert_attends(self, count: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Check causal attention for the context's last `count` tokens. Cells between the tokens hold stale copies."""
        inputs = self.driver.inputs
        cells = torch.tensor(inputs.shuffled(range(CELLS))[:TOKENS])
        cache = slots[torch.arange(CELLS) % TOKENS]
        cache[cells] = slots
        queries, lengths = in_whole_steps(inputs.queries(count)), torch.arange(TOKENS - count, TOKENS) + 1

        output = self.attend(queries, cache, cells.expand(count, -1), lengths)

        decoded = Float(self.layer.head_size, "f32")
        expected = expect(
            queries, keys, values, self.layer, RowFormat(decoded, decoded, *self.kernels.roundoffs(TOKENS))
        )
        pair = f"{self.key_type.name} keys and {self.value_type.name} values"
        deviation(output, expected).check(hint=f"{pair}, head size {self.layer.head_size}, batch of {count}")


def in_whole_steps(queries: Tensor) -> Tensor:
    """Return similar queries that q8_0 holds exactly, so that its rounding cannot hide a small fault."""
    step = 2 ** (queries.float().abs().amax(-1, keepdim=True) / 127).log2().round()
    steps = (queries / step).round().clamp(-127, 127)
    steps[..., ::BLOCK] = torch.where(steps[..., ::BLOCK] < 0, -127, 127)
    return steps * step


class Shapes:
    """The shapes that a case has tried. Each is checked or declined, and a pass needs one that was checked."""

    def __init__(self) -> None:
        self.checked = 0
        self._declined: dict[str, Declined] = {}

    @contextmanager
    def unless_declined(self, shape: str) -> Iterator[None]:
        try:
            yield
        except Declined as declined:
            self._declined[shape] = declined

    def conclude(self) -> None:
        if not self.checked:
            raise NotApplicable(str(list(self._declined.values())[-1]))
        if self._declined:
            note("declined", "; ".join(self._declined))


@requirement("KER-4")
@for_each("types")
def test_type_is_stored_rightly_or_declined(drivers: Drivers, preset: str) -> None:
    """Vectors have deviations from 1/4 to 64, as different models' have."""
    shapes = Shapes()
    for head_size in HEAD_SIZES:
        with shapes.unless_declined(f"head size {head_size}"):
            tokens = StoredTokens(drivers, preset, head_size, sizes=(0.25, 1, 4, 16, 64))
            if codec := tokens.key_type.codec:
                assert_rows_stored("key", tokens.key_rows, tokens.keys, codec)
                assert_rows_stored("value", tokens.value_rows, tokens.values, codec)
            else:
                tokens.checked_values()
                tokens.checked_keys()
            shapes.checked += 1
    shapes.conclude()


@requirement("KER-11")
@for_each("types")
def test_type_stays_finite_for_unusual_vectors(drivers: Drivers, preset: str) -> None:
    """An encoder divides by a block's range or norm. Whatever the layout, a zero must come back, and never a NaN."""
    shapes = Shapes()
    for head_size in HEAD_SIZES:
        with shapes.unless_declined(f"head size {head_size}"):
            driver = drivers.kernels(Layer(preset, head_size))
            zero, constant, tiny, with_outlier = x = driver.inputs.vectors(4)
            zero[:], constant[:] = 0, 3
            tiny /= 1e4
            with_outlier[:, 5] = 500
            slots = driver.store(x, x)

            output = driver.decode(driver.inputs.queries(6), [*slots.split(1), slots[:3], slots])

            assert_at_most("non-finite outputs", int((~output.isfinite()).sum()), 0, "non-finite")
            assert_at_most("largest element of a zero value", float(output[0].abs().max()), HALF_TINIEST)
            shapes.checked += 1
    shapes.conclude()


@requirement("KER-7")
@for_each("pairs")
def test_pair_attends_rightly_or_is_declined(drivers: Drivers, preset: str) -> None:
    shapes = Shapes()
    for head_size in HEAD_SIZES:
        with shapes.unless_declined(f"head size {head_size}"):
            tokens = StoredTokens(drivers, preset, head_size)
            slots, keys, values = tokens.context()
            for count in QUERY_COUNTS:
                with shapes.unless_declined(f"head size {head_size}, batch of {count}"):
                    tokens.assert_attends(count, slots, keys, values)
                    shapes.checked += 1
    shapes.conclude()
