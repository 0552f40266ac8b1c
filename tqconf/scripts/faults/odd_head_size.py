"""TurboQuant: a head size that is no power of two is accepted, and crashes at the first store of 3- or 4-bit keys.

The Hadamard matrix that rotates the keys is built for the next power of two.
"""

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.paths import serves_each_path
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.verdict import control, judge


def test_head_size_96_is_served_or_refused() -> None:
    crash = "shapes cannot be multiplied"
    control(serves_each_path(OneLayer(engine_config("turboquant_4bit_nc", {"head_dim": 128})), crash))

    layer = unless_refused(lambda: OneLayer(engine_config("turboquant_4bit_nc", {"head_dim": 96})))

    if layer is not None:
        judge(serves_each_path(layer, crash))
