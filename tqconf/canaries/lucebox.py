"""The hybrid canary and its DFlash drafter, fitted to what Lucebox takes for granted of a Qwen3.5."""

from typing import Any

import numpy as np

from tqconf.canaries import dflash
from tqconf.canaries.hybrid_layers import HIDDEN, ONE, Weights
from tqconf.canaries.vocabulary import BARRED, BIAS, FIRST, LAST, POISON, name_of

TARGET, DRAFTER, TEMPLATE = "lucebox.gguf", "lucebox-dflash.gguf", "lucebox.jinja"
VOCABULARY = 248320  # Qwen3.5's. Lucebox takes token 248070 for DFlash's mask, whatever the drafter's file says
# It gives a drafter the states of five layers, which it picks by itself. Of four layers, it only takes the second.
STATES, TARGET_LAYER = 5, 1
# It leaves a token in angle brackets out of an answer. So these get their plain names, which `tokens_in` reads too.
_RENAMED = {name_of(token): f"t{token}" for token in (POISON, FIRST, LAST)}


def entries(usual: list[str]) -> list[str]:
    return [_RENAMED.get(entry, entry) for entry in usual]


def template() -> str:
    """Return a chat template that adds nothing to a message, so that a chat can stand for any completion."""
    renaming = "".join(f" | replace('{old}', '{new}')" for old, new in _RENAMED.items())
    return "{% for message in messages %}{{ message.content" + renaming + " }}{% endfor %}"


def target(weights: Weights) -> Weights:
    """Fill the vocabulary up with masks, which the canary never says."""

    def filled(table: np.ndarray, row: np.ndarray) -> np.ndarray:
        return np.concatenate([table, np.broadcast_to(row, (VOCABULARY - len(table), HIDDEN))])

    embedding, head = "model.language_model.embed_tokens.weight", "lm_head.weight"
    barred = np.zeros_like(weights[head][0])
    barred[ONE] = BARRED / BIAS
    return {name: x for name, x in weights.items() if not name.startswith("mtp.")} | {
        embedding: filled(weights[embedding], weights[embedding][dflash.MASK]),
        head: filled(weights[head], barred),
    }


def drafter(config: dict[str, Any], weights: Weights) -> tuple[dict[str, Any], Weights]:
    """Let the drafter read everything from one layer's state. No later layer changes the channels that it reads."""
    projection = np.zeros((HIDDEN, STATES * HIDDEN), weights["fc.weight"].dtype)
    projection[:, :HIDDEN] = weights["fc.weight"].reshape(HIDDEN, -1, HIDDEN).sum(1)
    own = {"mask_token_id": dflash.MASK, "target_layer_ids": [TARGET_LAYER] * STATES}
    return config | {"dflash_config": own}, weights | {"fc.weight": projection}
