"""A DFlash drafter for the hybrid canary: it drafts a whole block in one pass, from the target's hidden states.

The block is the last token and then masks. Each layer makes one *hop*: it looks a token's successor up in the target's
states. The mask at place n of the block gets the last token n layers before the end, so it ends n hops further on.
A hop goes wrong after every fourth token id, as the MTP head's does, and the masks past `HOPS` always guess wrongly.
"""

from typing import Any

import numpy as np

from tqconf.canaries import Canary, links, rope, vocabulary
from tqconf.canaries import hybrid_layers as target
from tqconf.canaries.hybrid_layers import ANSWER, DRAFT_QUERY, HIDDEN, ONE, SHARED, SHUT, Weights, under
from tqconf.canaries.rope import HEAD_DIM, STILL
from tqconf.canaries.vocabulary import BIAS, CODE, FILLERS, MUTE, codes, idle_norm

BLOCK, HOPS = 16, 7
LAYERS = HOPS + 1
MASK = MUTE  # has no code, so a mask's FETCHED starts empty
TARGET_LAYERS = [0, 2]
GUESS = FILLERS[0]  # what a mask says if it finds nothing

# The drafter shares the target's embedding and output head, and so its channels. Only the target's states fill these:
KEY, FOUND_CODE, FOUND_QUERY = target.PREVIOUS, target.RECALLED, target.LABEL
# Only the block uses these:
ASKED, FETCHED = target.QUERY, target.VALUE
FLAGS = slice(ONE, HIDDEN)  # tell the output head which kind of token may come next

HEADS = 2
START, HOP = range(HEADS)
CACHE_BYTES_PER_TOKEN = LAYERS * HEADS * HEAD_DIM * 4  # a key and a value, in 16 bits
MLP = 4 * CODE
SCORE = 200  # nats, for a key that equals the query
NO_MATCH = 0.5  # a label that matches less than this loses to the block's own keys


def _projection(mask: np.ndarray) -> np.ndarray:
    """Return the map from the target's states to the drafter's context, which looks like a mask to the START head."""
    first, second = np.zeros((2, HIDDEN, HIDDEN))
    for channels in (DRAFT_QUERY, FLAGS):
        first[channels, ONE] = mask[channels] / BIAS
    first[KEY, target.PREVIOUS] = second[FOUND_CODE, target.VALUE] = second[FOUND_QUERY, DRAFT_QUERY] = np.eye(CODE)
    second[FOUND_CODE, ONE] = -codes()[GUESS] / BIAS  # the last hop adds it to all that it finds
    return np.hstack([first, second])


class _DrafterLayer:
    """An idle layer of a Qwen3, until its heads and its MLP get their jobs."""

    def __init__(self) -> None:
        self._q, self._k, self._v = np.zeros((3, HEADS, HEAD_DIM, HIDDEN))
        self._o = np.zeros((HIDDEN, HEADS, HEAD_DIM))
        self._added = np.zeros((HIDDEN, HIDDEN))  # the MLP adds this map of its input

    def copy_from_last_token(self, distance: int, source: slice, into: slice, mask: np.ndarray) -> None:
        """Give what the last token has more than a mask to the one mask at this distance from it."""
        self._q[START, :, ONE], self._k[START, :, ONE] = rope.query_and_key(distance, seed=0) / BIAS
        self._v[START, :, source] = self._o[into, START] = np.eye(CODE)
        self._v[START, :, ONE] -= mask[source] / BIAS

    def hop(self, found: slice, into: slice) -> None:
        constant, *label = STILL
        own = np.eye(CODE)[SHARED : SHARED + len(label)]
        self._q[HOP, label, ASKED] = self._k[HOP, label, KEY] = own
        self._q[HOP, constant, ONE] = NO_MATCH * len(label) ** 0.5 / BIAS
        self._k[HOP, constant, ONE] = 0.1 / BIAS  # the norm makes it the whole of a key that has no label
        self._v[HOP, :, found] = self._o[into, HOP] = np.eye(CODE)

    def ask_for_what_was_fetched(self) -> None:
        """Move FETCHED to ASKED. In the first layer, this also clears what the embedding left in the way."""
        for channels in (ASKED, FETCHED, FOUND_QUERY):
            self._added[channels, channels] = -np.eye(CODE)
        self._added[ASKED, FETCHED] = np.eye(CODE)

    def guess(self) -> None:
        """Add the guesses: GUESS where nothing is found, and a link's window bit is set while its latch is not."""
        self._v[HOP, :, ONE] = codes()[GUESS] / BIAS
        self._added[target.BITS + links.LATCHES : target.BITS + target.STATE_HEADS, ONE] = 1 / BIAS

    def weights(self) -> Weights:
        read = np.r_[ASKED, FETCHED, FOUND_QUERY, FLAGS]
        gate = np.zeros((MLP, HIDDEN))
        gate[:, ONE] = SHUT / BIAS  # wide open, which makes the MLP linear
        attention = {
            "q_proj": self._q.reshape(-1, HIDDEN),
            "k_proj": self._k.reshape(-1, HIDDEN),
            "v_proj": self._v.reshape(-1, HIDDEN),
            "o_proj": self._o.reshape(HIDDEN, -1),
            "q_norm": np.full(HEAD_DIM, SCORE / HEAD_DIM**0.5),
            "k_norm": np.ones(HEAD_DIM),
        }
        mlp = {"gate_proj": gate, "up_proj": np.eye(HIDDEN)[read] / SHUT, "down_proj": self._added[:, read]}
        norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], idle_norm(HIDDEN))
        return under("self_attn", attention) | under("mlp", mlp) | norms


def weights(embedding: np.ndarray) -> Weights:
    """Return the weights that suit a target with this embedding."""
    mask = embedding[MASK].astype(np.float64)
    *layers, last = (_DrafterLayer() for _ in range(LAYERS))
    for index, layer in enumerate(layers):
        layer.copy_from_last_token(HOPS - index, DRAFT_QUERY, FETCHED, mask)
        if index > 0:
            layer.hop(FOUND_QUERY, FETCHED)
        layer.ask_for_what_was_fetched()
    last.hop(FOUND_CODE, ANSWER)
    last.copy_from_last_token(1, FLAGS, FLAGS, mask)  # so the first draft can be a link or a die's face
    last.guess()

    found = {"fc": _projection(mask), "hidden_norm": idle_norm(HIDDEN), "norm": idle_norm(HIDDEN)}
    for index, layer in enumerate([*layers, last]):
        found |= under(f"layers.{index}", layer.weights())
    return {f"{name}.weight": x for name, x in found.items()}


def config(canary: Canary) -> dict[str, Any]:
    return vocabulary.common_config(canary) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "head_dim": HEAD_DIM,
        "rope_theta": rope.THETA,
        "block_size": BLOCK,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": TARGET_LAYERS},
    }
