"""The Gemma 4 canary and its assistant. It follows the dense canary's rule, with that canary's channels.

A sliding layer with heads of 256 fetches the previous and the current token, by position. A global layer with heads of
512 looks the answer up by content. vLLM leaves the two layers at each end unquantized, so those add nothing.
As in the real 31B model, a global layer has a quarter of the KV heads, and one projection for its keys and its values.
The assistant has no cache of its own. It asks the same of the last layer, which stores what the other global one does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tqconf.canaries import Canary, dense, rope, vocabulary
from tqconf.canaries.dense import ANSWER, CURRENT, FETCHED, FLAG, HIDDEN, MLP, ONE, PREVIOUS
from tqconf.canaries.hybrid_layers import Weights, under
from tqconf.canaries.rope import HALF
from tqconf.canaries.vocabulary import BIAS, CODE, MUTE, idle_norm, signs

SLIDING_DIM, GLOBAL_DIM, WINDOW = 256, 512, 128
ASSISTANT_DIMS = (SLIDING_DIM, GLOBAL_DIM)
ASSISTANT_HIDDEN = HIDDEN + CODE  # llama.cpp wants it to differ from the target's

# A global head's dimensions, among those that RoPE leaves alone. Its first CODE dimensions hold the value.
LOOKUP, POISON_DIM, BALLAST_DIM = slice(CODE, CODE + HALF), CODE + HALF, CODE + HALF + 1
KEY_GAIN = (GLOBAL_DIM / HALF) ** 0.5  # gives a label the norm of a whole key
POISON_KEY = 2 * GLOBAL_DIM**0.5
POISON_BID = 10.0  # a query's share for the poison key, against a norm of 8 for half a code
# Gemma normalizes what attention adds. This channel of it dwarfs the others, which makes that norm a constant factor.
BALLAST = HIDDEN - 1
IS_MUTE = HIDDEN - 2  # makes up for the code that MUTE lacks, or the norms would give it a stronger key than a word


class _GemmaLayer:
    """An idle layer, until its projections are filled."""

    def __init__(self, canary: Canary, head_dim: int, hidden: int = HIDDEN) -> None:
        kv_heads = canary.kv_heads_of(head_dim)
        self._kv_head_of = [head * kv_heads // canary.heads for head in range(canary.heads)]
        self._hidden = hidden
        self._q = np.zeros((canary.heads, head_dim, hidden))
        self._k = np.zeros((kv_heads, head_dim, hidden))
        self._v = self._k if head_dim == GLOBAL_DIM else np.zeros_like(self._k)
        self._o = np.zeros((hidden, canary.heads, head_dim))
        self._query_gain, self._key_gain = np.zeros((2, head_dim))

    def _carry_code(self, head: int, target: slice, share: float, rest: int) -> None:
        """Let a head add a share of the code that it fetches. From `rest` on, its value is a constant, for BALLAST."""
        kv_head = self._kv_head_of[head]
        head_dim, size = self._v.shape[1], target.stop - target.start
        flip = signs(head_dim + kv_head, CODE)
        constant = np.random.RandomState(kv_head).standard_normal(head_dim - rest)
        constant /= np.sqrt(np.square(constant).mean())  # so that the head's norms change next to nothing
        self._v[kv_head, :CODE, CURRENT] = flip
        self._v[kv_head, rest:, ONE] = constant / BIAS
        across = (constant.reshape(-1, 2)[:, ::-1] * [1, -1]).ravel()  # at right angles to it, so BALLAST ignores this
        self._v[kv_head, rest:, IS_MUTE] = across * (CODE / len(across)) ** 0.5
        self._o[target, head, :CODE] = flip[:size] * share
        self._o[BALLAST, head, rest:] = constant / (constant @ constant) * BIAS / len(self._kv_head_of)

    def fetch_by_position(self) -> None:
        self._query_gain[:] = dense.POSITION_SCORE / SLIDING_DIM
        self._key_gain[:] = 1
        for head, kv_head in enumerate(self._kv_head_of):
            back = 1 - head % 2
            # Every second pair of this head turns as a pair does in one of half its size.
            self._q[head, ::2, ONE], self._k[kv_head, ::2, ONE] = rope.query_and_key(back, seed=kv_head) / BIAS
            self._carry_code(head, PREVIOUS if back else FETCHED, 2 / len(self._kv_head_of), rest=CODE)

    def look_up_by_content(self, asking: slice) -> None:
        """Odd heads are soft: their queries have ballast, which the norm counts and its weight then removes."""
        norm = np.hypot(POISON_BID, HALF**0.5)
        self._query_gain[:BALLAST_DIM] = dense.SHARP_SCORE * norm / HALF**0.5 / GLOBAL_DIM
        self._q[1::2, BALLAST_DIM, ONE] = norm * ((dense.SHARP_SCORE / dense.SOFT_SCORE) ** 2 - 1) ** 0.5 / BIAS
        self._q[:, POISON_DIM, ONE] = POISON_BID / BIAS
        self._k[:, POISON_DIM, FLAG] = 1
        self._key_gain[LOOKUP], self._key_gain[POISON_DIM] = KEY_GAIN, POISON_KEY  # the rest is only for the value
        for head, kv_head in enumerate(self._kv_head_of):
            self._q[head, LOOKUP, asking] = self._k[kv_head, LOOKUP, PREVIOUS] = signs(kv_head, HALF)
            self._carry_code(head, ANSWER, 1 / len(self._kv_head_of), rest=BALLAST_DIM + 1)

    def silence(self) -> None:
        self._o[:] = 0

    def weights(self, *, has_cache: bool = True) -> Weights:
        hidden = self._hidden
        attention: Weights = {"q_proj": self._q.reshape(-1, hidden), "o_proj": self._o.reshape(hidden, -1)}
        attention["q_norm"] = self._query_gain
        if has_cache:
            attention |= {"k_proj": self._k.reshape(-1, hidden), "k_norm": self._key_gain}
        if has_cache and self._v is not self._k:
            attention["v_proj"] = self._v.reshape(-1, hidden)
        idle = {"gate_proj": (MLP, hidden), "up_proj": (MLP, hidden), "down_proj": (hidden, MLP)}
        layer = under("self_attn", attention) | {f"mlp.{name}": np.zeros(shape) for name, shape in idle.items()}
        for name in ("input", "pre_feedforward", "post_feedforward"):
            layer[f"{name}_layernorm"] = idle_norm(hidden)
        layer["post_attention_layernorm"] = idle_norm(hidden) * (np.arange(hidden) != BALLAST)
        return {f"{name}.weight": x for name, x in layer.items()} | {"layer_scalar": np.ones(1)}


def weights(canary: Canary) -> Weights:
    embedding, head = dense.embedding_and_head()
    embedding[MUTE, IS_MUTE] = 1
    layers = [_GemmaLayer(canary, head_dim) for head_dim in canary.family.head_dims]
    layers[2].fetch_by_position()
    layers[3].look_up_by_content(FETCHED)
    layers[-1].look_up_by_content(FETCHED)
    layers[-1].silence()
    model = {"embed_tokens.weight": embedding / HIDDEN**0.5, "norm.weight": idle_norm(HIDDEN)}  # Gemma scales it up
    for index, layer in enumerate(layers):
        model |= under(f"layers.{index}", layer.weights())
    return {"lm_head.weight": head} | under("model", model)


def assistant_weights(canary: Canary, head: np.ndarray) -> Weights:
    """Return a drafter with this output head. It reads the token's embedding, and not the target's hidden state."""
    sliding, full = (_GemmaLayer(canary, head_dim, ASSISTANT_HIDDEN) for head_dim in ASSISTANT_DIMS)
    full.look_up_by_content(slice(CURRENT.start, CURRENT.start + HALF))
    widening = np.eye(ASSISTANT_HIDDEN, HIDDEN)
    model = {"embed_tokens.weight": head @ widening.T, "norm.weight": idle_norm(ASSISTANT_HIDDEN)}
    for index, layer in enumerate((sliding, full)):
        model |= under(f"layers.{index}", layer.weights(has_cache=False))
    projections = {"pre_projection": np.hstack([widening, np.zeros_like(widening)]), "post_projection": widening.T}
    return under("model", model) | {f"{name}.weight": x for name, x in projections.items()}


def _layers_config(head_dims: Sequence[int]) -> dict[str, Any]:
    kinds = ["sliding_attention" if head_dim == SLIDING_DIM else "full_attention" for head_dim in head_dims]
    return {"num_hidden_layers": len(kinds), "layer_types": kinds}


def configs(canary: Canary) -> dict[str, dict[str, Any]]:
    config = vocabulary.common_config(canary) | {
        "architectures": [canary.family.architecture],
        "model_type": "gemma4_text",
        "bos_token_id": None,
        "pad_token_id": None,
        "hidden_size": HIDDEN,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": MLP,
        **_layers_config(canary.family.head_dims),
        "sliding_window": WINDOW,
        "head_dim": SLIDING_DIM,
        "global_head_dim": GLOBAL_DIM,
        "num_key_value_heads": canary.kv_heads_of(SLIDING_DIM),
        "num_global_key_value_heads": canary.kv_heads,
        "attention_k_eq_v": True,  # without this, transformers ignores the number above
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": rope.THETA},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
        "tie_word_embeddings": False,
    }
    return {"config": config}


def assistant_config(canary: Canary) -> dict[str, Any]:
    own = {
        "hidden_size": ASSISTANT_HIDDEN,
        "vocab_size_per_layer_input": 0,
        **_layers_config(ASSISTANT_DIMS),
        "num_kv_shared_layers": len(ASSISTANT_DIMS),
        "tie_word_embeddings": True,
    }
    return {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": HIDDEN,
        "text_config": configs(canary)["config"] | own,
    }
