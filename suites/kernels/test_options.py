"""What a build may refuse, but must not accept and then get wrong."""

import math

import pytest
import torch

from reference_kernels import oracle
from tqconf.attention.checks.distortion import key_distortion, value_distortion
from tqconf.attention.drivers import Drivers
from tqconf.outcomes.measurements import assert_at_most
from tqconf.plugin.markers import by_preset, needs, requirement, with_presets
from tqconf.spec.attention import Layer
from tqconf.spec.models import attention_heads
from tqconf.spec.needs import Need

from .shared_checks import OPTIONS, assert_applies_option


@requirement("KER-13")
@needs(Need.VLLM_SLOTS)
@by_preset(("preset", "head_size"), [("k8v4", 80), ("k8v4", 96), ("4bit_nc", 96), ("3bit_nc", 80), ("4bit_nc", 512)])
def test_unusual_head_size(drivers: Drivers, preset: str, head_size: int) -> None:
    """The format fixes no rotation for 80 or 96, so these are judged by a round trip, whatever their layout."""
    driver = drivers.kernels(Layer(preset, head_size))
    layer, count = driver.layer, 24
    keys, values = driver.inputs.vectors(count) / 4, driver.inputs.vectors(4).abs() + 1
    values[::2] *= -1  # all of one sign, so that a masked lane's zero would be the minimum or the maximum
    queries = (4 * driver.inputs.normal(2, layer.query_heads, head_size)).to(layer.dtype)

    scores = driver.scores(queries, keys)
    output = driver.decode(driver.inputs.queries(4), driver.store(keys[:4], values).split(1))

    # Scores have unit variance, so their squared error is the keys' distortion. Five standard errors of a variance,
    # doubled because the rows share their keys.
    exact = torch.einsum("qhd,khd->qhk", queries.double(), oracle.per_query_head(keys, layer.query_heads))
    error = float((scores - exact * layer.scoring.scale).square().mean())
    assert_at_most(
        "squared score error", error, key_distortion(layer.format) * (1 + 10 * math.sqrt(2 / scores.numel()))
    )
    exact = oracle.per_query_head(values, layer.query_heads)
    error = float((output - exact).square().sum() / exact.square().sum())
    assert_at_most(
        "value distortion", error, value_distortion(values, layer.format) * (1 + 5 / math.sqrt(values.numel()))
    )


@requirement("KER-13")
@needs(Need.GPU)
@with_presets("k3v4_nc")
def test_gemma_4_global_layer(drivers: Drivers, preset: str) -> None:
    query_heads, kv_heads, head_size = attention_heads("gemma-4")
    driver = drivers.kernels(Layer(preset, head_size, query_heads, kv_heads, dtype=torch.bfloat16, splits=32))

    driver.assert_decodes(driver.contexts([2049, 3, 300]))


@requirement("KER-14")
@pytest.mark.parametrize("option", OPTIONS)
def test_scoring_option(drivers: Drivers, preset: str, option: str) -> None:
    assert_applies_option(drivers, preset, option)
