"""TurboQuant: a layer's soft cap and ALiBi slopes are accepted and never applied.

The backend's constructor takes `logits_soft_cap` and `alibi_slopes`, and passes neither to a kernel.
"""

import math
from typing import Any

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.verdict import Observation, control, judge
from tqconf.scripts.parts.weights import set_scores, weights_match

SCORES = [4.0, 2.0, 1.0, 1.0]


def start(**options: Any) -> OneLayer:
    layer = OneLayer(engine_config("turboquant_k8v4"), **options)
    set_scores(layer, SCORES, key_size=0.25)  # keys that every 8-bit float format holds exactly
    return layer


def prefill_and_decode(what: str, layer: OneLayer, scores: list[float]) -> list[Observation]:
    prefill = weights_match(f"{what}, in prefill", layer.step(range(4)), scores)
    return [prefill, weights_match(f"{what}, in decode", layer.step(range(3, 4)), scores)]


def test_soft_cap_and_alibi_are_applied_or_refused() -> None:
    for observation in prefill_and_decode("Neither option", start(), SCORES):
        control(observation)

    observations = []
    if layer := unless_refused(lambda: start(logits_soft_cap=2.0)):
        capped = [2 * math.tanh(score / 2) for score in SCORES]
        observations += prefill_and_decode("logits_soft_cap=2", layer, capped)
    if layer := unless_refused(lambda: start(alibi_slopes=[1.0, 1.0])):
        biased = [score - distance for score, distance in zip(SCORES, [3, 2, 1, 0], strict=True)]
        observations += prefill_and_decode("An ALiBi slope of 1", layer, biased)
    judge(*observations)
