"""Judge the output of a `OneLayer`, which its one-hot values make a row of attention weights."""

import torch

from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.verdict import Observation


def positions_seen(what: str, output: torch.Tensor, tokens: range) -> Observation:
    """Check that each token attends to all positions up to its own, and to no other. Half a weight is the line."""
    weights = output[:, 0].float().cpu()
    seen = [torch.where(row > row.max() / 2)[0].tolist() for row in weights]
    causal = [list(range(token + 1)) for token in tokens]

    def spell(rows: list[list[int]]) -> str:
        spans = [f"{row[0]}-{row[-1]} ({len(row)})" if row else "none" for row in rows]
        return f"tokens {tokens[0]}-{tokens[-1]} attend to positions {', '.join(spans)}"

    return Observation(what, spell(causal), spell(seen), right=seen == causal)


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


def serves_each_path(layer: OneLayer, crash: str) -> Observation:
    """Run a prompt, a long and a short chunk and a decode. An error that lacks the words in `crash` is passed on."""
    head_dim = len(layer.values)
    what = f"Head size {head_dim}"
    layer.queries[:] = 2 * layer.keys  # each token then scores 2 * sqrt(head_dim) on itself, and about 2 on others
    expected = "each token attends to itself, or vLLM refuses the layer at start-up"
    for tokens in (range(20), range(20, 150), range(150, 152), range(152, 153)):
        where = f"tokens {tokens[0]}-{tokens[-1]}"
        try:
            weights = layer.step(tokens)[:, 0].float().cpu()
        except Exception as error:
            if crash not in str(error):
                raise
            return Observation(what, expected, f"accepted, and {where} raise {error!r}", right=False)
        own = weights[range(len(tokens)), [token % head_dim for token in tokens]].min()
        if not own > 0.5:
            return Observation(what, expected, f"one of {where} gives itself the weight {own:.2f}", right=False)
    return Observation(what, expected, "each token attends to itself", right=True)
