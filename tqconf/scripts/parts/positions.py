"""Judge which positions the tokens of a `OneLayer` attend to."""

import torch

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
