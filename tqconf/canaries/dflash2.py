"""The DFlash drafter as a DFlash2, whose convolutions and selector of candidates are set so that they change no draft.

A trained DFlash2 has only sliding layers, whose blocks go back to the pool while a request runs. Here the first layer
slides. It is the one that looks nothing up, so the drafts are as good in a long context as in a short one.
"""

import re
from typing import Any

import numpy as np

from tqconf.canaries import Canary, dflash, vocabulary
from tqconf.canaries.hybrid_layers import HIDDEN, Weights, under

ARCHITECTURE = "DFlash2DraftModel"
DRAFTS = dflash.HOPS
WINDOW, TAPS, GROUP, CANDIDATES = 2048, 2, 16, 16  # as in Qwen3.8-27B's drafter
RANK = 16
SIZES = {"conv_kernel_size": TAPS, "conv_group_size": GROUP, "selector_top_k": CANDIDATES, "selector_rank": RANK}


def is_named_in(name: str) -> bool:
    """Tell whether a draft model's name says that it is a DFlash2. A size, as in DFlash-2B, does not."""
    return re.search(r"dflash[-_]?v?2(?![a-z\d]|\.\d+b)", name, re.IGNORECASE) is not None


def added_weights(canary: Canary) -> Weights:
    """Return the weights that DFlash lacks."""
    own_token_only = np.zeros((2, TAPS, HIDDEN))  # before a sublayer, and after it
    own_token_only[:, 0] = 1
    idle = {"base_kernel": own_token_only, "kernel_projection.weight": np.zeros((2 * TAPS * HIDDEN // GROUP, HIDDEN))}
    codebook = np.zeros((vocabulary.size_of(canary), RANK))
    selector: Weights = {"predecessor_codebook": codebook, "successor_codebook": codebook}
    found = under("candidate_selector", selector | {"hidden_projection.weight": np.zeros((RANK, HIDDEN))})
    for index in range(dflash.LAYERS):
        found |= under(f"layers.{index}", under("attention_conv", idle) | under("mlp_conv", idle))
    return found


def config_from(first: dict[str, Any], layer_types: list[str]) -> dict[str, Any]:
    """Return the config of a DFlash2 with the shape of this DFlash, and with these layers."""
    return first | {
        "architectures": [ARCHITECTURE],
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "is_causal": False,
        "block_size": DRAFTS + 1,
        "dflash_config": first["dflash_config"] | SIZES | {"block_size": DRAFTS + 1},
    }


def config(canary: Canary) -> dict[str, Any]:
    return config_from(dflash.config(canary), ["sliding_attention", *["full_attention"] * (dflash.LAYERS - 1)])
