"""TurboQuant: finite bfloat16 keys and values beyond 65,504 turn the output into NaN or infinity.

The store kernel casts a value's step and minimum, and a key's norm, to float16 without a clamp.
"""

import torch

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.verdict import Observation, control, judge


def decode(layer: OneLayer, key_size: float, outlier: float) -> Observation:
    """Decode a request of one token, which reads its own key and value back from the cache."""
    layer.queries[0] = 1 / key_size
    layer.keys[0] = key_size * layer.keys[0].sign()
    layer.values[0, :, 5] = outlier
    output = layer.step(range(1))
    what = f"A key of norm {layer.keys[0, 0].float().norm():,.0f}, and a value with the element {outlier:,.0f}"
    broken = int((~torch.isfinite(output)).sum())
    return Observation(what, "a finite output", f"{broken} of {output.numel()} elements are not finite", broken == 0)


def test_inputs_beyond_float16_stay_finite() -> None:
    layer = OneLayer(engine_config("turboquant_4bit_nc", dtype="bfloat16"))
    control(decode(layer, key_size=5000, outlier=-60_000))

    judge(
        decode(layer, key_size=1, outlier=-70_000),  # the minimum
        decode(layer, key_size=1, outlier=2_000_000),  # the step, which is a fifteenth of that
        decode(layer, key_size=6000, outlier=1),  # the norm
    )
