"""Inputs that are not Gaussian."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.formats import FP16_MAX
from tqconf.attention.checks.output import deviation
from tqconf.attention.checks.slots import VllmSlots
from tqconf.attention.drivers import Drivers
from tqconf.attention.offset_inputs import OFFSET_HINT, OffsetInputs
from tqconf.outcomes.measurements import assert_at_most
from tqconf.plugin.markers import by_preset, needs, requirement, with_presets
from tqconf.spec.attention import Layer
from tqconf.spec.needs import Need

from .trained_activations import activations

Qkv = tuple[Tensor, Tensor, Tensor]
gpu = needs(Need.GPU)


def with_zeros(q: Tensor, k: Tensor, v: Tensor) -> Qkv:
    q[0, 0], k[::3], v[1::3] = 0, 0, 0
    return q, k, v


def constant(q: Tensor, k: Tensor, v: Tensor) -> Qkv:
    return q, k[..., :1].expand_as(k), v[..., :1].expand_as(v)


def biased(q: Tensor, k: Tensor, v: Tensor) -> Qkv:
    """Scores lie near +150 for one request and -150 for the other, far outside what exp can take."""
    sign = torch.tensor([1, -1], device=q.device)[:, None, None]
    q[..., ::4], k[..., ::4] = 30 * sign, 1.75
    return q, k, v + 40 * sign.repeat(len(v) // 2, 1, 1)


def with_outlier_channels(q: Tensor, k: Tensor, v: Tensor) -> Qkv:
    k[..., [0, 77, -1]] *= 40
    v[..., [0, 50, -1]] *= 100
    return q / 6, k, v


KINDS: dict[str, Callable[[Tensor, Tensor, Tensor], Qkv]] = {
    "zero": with_zeros,
    "constant": constant,
    "tiny": lambda q, k, v: (q * 1e3, k / 1e3, v / 1e4),
    "huge": lambda q, k, v: (q / 2e3, k * 2e3, v * 1e4),
    "biased": biased,
    "outliers": with_outlier_channels,
}


@requirement("KER-11")
@pytest.mark.parametrize("kind", KINDS)
@with_presets("k8v4", "3bit_nc")
def test_unusual_vectors(drivers: Drivers, presets: tuple[str, ...], kind: str) -> None:
    """The presets are one of each key and value quantizer."""
    for preset in presets:
        driver = drivers.kernels(Layer(preset))
        queries, keys, values = KINDS[kind](
            driver.inputs.queries(2), driver.inputs.vectors(12), driver.inputs.vectors(12)
        )
        keys, values = driver.format.storable(keys), driver.format.storable(values)

        slots = driver.assert_stores(keys, values)

        driver.assert_decodes([slots, slots[3:]], queries)


@requirement("KER-11")
@pytest.mark.slow
@by_preset("preset", ["k8v4", "4bit_nc", "3bit_nc"])
def test_keys_and_values_of_a_real_model(drivers: Drivers, preset: str) -> None:
    for queries, keys, values in activations():
        driver = drivers.kernels(Layer(preset, keys.shape[-1], queries.shape[1], keys.shape[1]))
        queries, keys, values = (x.to(drivers.device, driver.layer.dtype) for x in (queries, keys, values))

        slots = driver.assert_stores(keys, values)

        driver.assert_decodes([slots], queries[-1:])


@requirement("KER-17")
@by_preset(
    ("preset", "head_size", "dtype", "splits", "longest"),
    [
        ("k8v4", 128, torch.float16, 3, 131),
        ("k8v4", 256, torch.bfloat16, 1, 67),
        ("4bit_nc", 256, torch.bfloat16, 32, 131),
        ("3bit_nc", 64, torch.float16, 2, 523),
        pytest.param("k8v4", 256, torch.bfloat16, 32, 8197, marks=gpu),
        pytest.param("4bit_nc", 128, torch.float16, 32, 8197, marks=gpu),
    ],
)
def test_scores_with_a_common_offset(
    drivers: Drivers, preset: str, head_size: int, dtype: torch.dtype, splits: int, longest: int
) -> None:
    """The lengths give splits of unequal size, so that their log-sum-exps differ even where all keys are the same."""
    driver = drivers.kernels(Layer(preset, head_size, query_heads=2, kv_heads=1, dtype=dtype, splits=splits))
    elementwise = isinstance(driver.format, VllmSlots) and driver.format.slot.fp8_keys
    inputs = OffsetInputs(driver.layer, drivers.device, drivers.seed, elementwise=elementwise)
    contexts = [driver.format.encode(inputs.keys(length), inputs.vectors(length)) for length in (5, 37, longest)]
    queries = inputs.queries(len(contexts))

    outputs = driver.decode(queries, contexts)

    for query, context, output in zip(queries.split(1), contexts, outputs.split(1), strict=True):
        without_offset = driver.format.expect(query * ~inputs.common, context, driver.layer)
        deviation(output, without_offset).check(hint=f"a request of length {len(context)}; {OFFSET_HINT}")


@requirement("KER-12")
@needs(Need.VLLM_SLOTS)
@by_preset(
    ("preset", "element"), [("k8v4", "low_value"), ("3bit_nc", "high_value"), ("4bit_nc", "key"), ("k8v4", "key")]
)
def test_inputs_beyond_float16(drivers: Drivers, preset: str, element: str) -> None:
    """A request of one token gets that token's value back, so only saturation is allowed for, not a layout."""
    driver = drivers.kernels(Layer(preset, dtype=torch.bfloat16))
    keys, values = driver.inputs.vectors(1), driver.inputs.vectors(1)
    if element == "key":
        keys = 6000 * keys.sign()  # finite elements, and a norm of 67,882
    else:
        values[..., 5] = -70_000 if element == "low_value" else 1e6

    output = driver.decode(driver.inputs.queries(1) / 6000, [driver.store(keys, values)]).double()

    assert_at_most("non-finite outputs", int((~output.isfinite()).sum()), 0, "non-finite")
    exact = oracle.per_query_head(values, driver.layer.query_heads)
    saturated = exact.clamp(-FP16_MAX, FP16_MAX)
    nearest = output.clamp(torch.minimum(exact, saturated), torch.maximum(exact, saturated))
    step = (exact.amax(-1, keepdim=True) - exact.amin(-1, keepdim=True)) / (2**driver.layer.format.value_bits - 1)
    assert_at_most("error, in quantization steps,", float(((output - nearest).abs() / step).max()), 1)
