"""Judge a `OneLayer` on each path through the backend."""

from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.verdict import Observation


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
