"""TurboQuant: below sm_89, k8v4 clips every element of a key to +-1.75.

There the keys are cast to float8e4b15, whose largest number is 1.75, with no scale. On a newer GPU, this test tells
vLLM's TurboQuant code that it runs on sm_86. The kernels that it then picks run on the real GPU.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import SkipTest
from unittest.mock import patch

import torch
from vllm.v1.attention.ops import triton_turboquant_decode

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.verdict import Observation, control, judge
from tqconf.scripts.parts.weights import set_scores, weights_match


@contextmanager
def as_on_ampere() -> Iterator[None]:
    real_capability = torch.cuda.get_device_capability
    if real_capability() < (8, 9):
        yield
        return
    asked = False

    def capability(device: Any = None) -> tuple[int, int]:
        nonlocal asked
        if "turboquant" not in sys._getframe(1).f_globals.get("__name__", ""):
            return real_capability(device)  # Triton has to compile for the real GPU
        asked = True
        return (8, 6)

    earlier_answers = getattr(triton_turboquant_decode, "_FP8_E4B15", {})
    with patch.object(torch.cuda, "get_device_capability", capability), patch.dict(earlier_answers, clear=True):
        yield
    if not asked:
        raise SkipTest("this build did not ask torch for the GPU's capability: run this test on a GPU below sm_89")


def decode(layer: OneLayer, key_size: float) -> Observation:
    scores = [4.0, 2.0]
    set_scores(layer, scores, key_size)
    layer.step(range(1))
    what = f"Two keys with elements of +-{scores[0] * key_size} and +-{scores[1] * key_size}"
    return weights_match(what, layer.step(range(1, 2)), scores)


def test_8_bit_keys_keep_their_size_on_ampere() -> None:
    engine_config("auto")  # skips the test where there is no GPU to ask
    with as_on_ampere():
        layer = unless_refused(lambda: OneLayer(engine_config("turboquant_k8v4")))
        if layer is not None:
            control(decode(layer, key_size=0.25))
            judge(decode(layer, key_size=1.0))
