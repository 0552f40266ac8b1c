"""What quantizing loses, against the original vectors and against theory.

Bounds are two-sided: too little error means that the preset is not the one in use. The intervals of different
bit widths do not overlap, so passing them all shows that the error falls as bits rise.
"""

import math

import torch

from reference_kernels.formats import PRESETS
from tqconf.attention.checks.distortion import key_distortion
from tqconf.attention.drivers import Drivers
from tqconf.outcomes.measurements import assert_within
from tqconf.plugin.markers import by_preset, needs, requirement
from tqconf.spec.attention import Layer
from tqconf.spec.needs import Need

from .shared_checks import assert_gaussian_distortion


@requirement("KER-5")
@by_preset("preset", PRESETS)
def test_distortion_of_gaussian_vectors(drivers: Drivers, preset: str) -> None:
    assert_gaussian_distortion(drivers, Layer(preset))


@requirement("KER-6")
@needs(Need.VLLM_SLOTS)
@by_preset("preset", ["k8v4", "4bit_nc", "3bit_nc"])
def test_inner_product_bias(drivers: Drivers, preset: str) -> None:
    """Each key is scored against itself, through the subject's store and decode."""
    count = 16
    driver = drivers.kernels(Layer(preset))
    layer, group = driver.layer, driver.layer.query_heads // driver.layer.kv_heads
    keys = driver.inputs.vectors(count) / 4
    own = keys.float() / keys.float().square().sum(-1, keepdim=True) * 4 / layer.scoring.scale  # each scores 4
    queries = own.view(-1, group, layer.kv_heads, layer.head_size).transpose(1, 2).flatten(1, 2).to(layer.dtype)

    scores = driver.scores(queries, keys)

    key_of_row = torch.arange(count, device=drivers.device).view(-1, group).repeat(1, layer.kv_heads)
    gain = float(scores.gather(-1, key_of_row[..., None]).mean()) / 4
    distortion = key_distortion(layer.format)
    if layer.format.fp8_keys:  # unbiased rounding; weighing each error by its element's square triples the variance
        expected, deviation = 1.0, math.sqrt(3 * distortion / layer.head_size)
    else:  # a unit vector at squared distance d from the key has gain 1 - d/2
        expected, deviation = 1 - distortion / 2, 3 * distortion / 2 / math.sqrt(layer.head_size)
    margin = 5 * deviation / math.sqrt(count * layer.kv_heads) + 1e-3  # and the rounding of the readout
    assert_within("inner-product gain", gain, expected, margin)
