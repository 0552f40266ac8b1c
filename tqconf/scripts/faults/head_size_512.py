"""TurboQuant: head size 512, which Gemma 4's global layers have, is accepted and crashes at the first prefill.

Prefill always calls FlashAttention, which TurboQuant forces to version 2, and that ends at head size 256.
"""

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.paths import serves_each_path
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.verdict import control, judge


def test_head_size_512_is_served_or_refused() -> None:
    crash = "only supports head dimension at most"
    control(serves_each_path(OneLayer(engine_config("turboquant_k8v4", {"head_dim": 256})), crash))

    layer = unless_refused(lambda: OneLayer(engine_config("turboquant_k8v4", {"head_dim": 512})))

    if layer is not None:
        judge(serves_each_path(layer, crash))
