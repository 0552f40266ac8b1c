"""Set the scores of a `OneLayer`, and judge the attention weights that it gives."""

import torch

from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.verdict import Observation


def weights_match(what: str, output: torch.Tensor, scores: list[float]) -> Observation:
    """Check that the last token's weights are the softmax of these scores. A 4-bit value is off by 1/30 at most."""
    expected = torch.tensor(scores).softmax(0)
    got = output[-1, 0, : len(scores)].float().cpu()

    def spell(weights: torch.Tensor) -> str:
        return "attention weights " + " ".join(f"{weight:.2f}" for weight in weights.tolist())

    return Observation(what, spell(expected), spell(got), right=bool((got - expected).abs().max() < 0.05))


def set_scores(layer: OneLayer, scores: list[float], key_size: float = 1) -> None:
    """Give the first positions these scores, for any query. A key's elements are its score times +-key_size."""
    signs = layer.keys[0, 0].sign()
    layer.queries[:] = signs / (key_size * len(signs) ** 0.5)
    for position, score in enumerate(scores):
        layer.keys[position] = signs * score * key_size
