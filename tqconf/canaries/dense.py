"""The dense canary: a plain Llama with two working layers between idle ones, which vLLM leaves unquantized.

The first fetches the previous and the current token from the cache, by position. The second looks the answer up by
content. In slot 0, a token is its own predecessor.
"""

from typing import Any

import numpy as np

from tqconf.canaries import Canary, rope, vocabulary
from tqconf.canaries.dice import add_dice
from tqconf.canaries.rope import HALF, HEAD_DIM, STILL
from tqconf.canaries.vocabulary import BIAS, CODE, LOGIT, POISON, SIZE, codes, idle_norm, signs

HIDDEN, MLP = 512, 32

# The residual stream's channels. PREVIOUS and FETCHED hold the first half of a code.
CURRENT = slice(0, 128)
PREVIOUS = slice(128, 192)
FETCHED = slice(192, 256)
ANSWER = slice(256, 384)
ONE = 384
FLAG = 385
DICE_CHANNELS = 386

POISON_DIM = rope.TURNING
# Nats for a match. Sharp heads decide the token. Soft ones are not saturated, so log-probabilities follow the scores.
POSITION_SCORE, SHARP_SCORE, SOFT_SCORE = 200, 100, 8


class _Attention:
    """An idle layer, until its projections are filled. Even and odd heads get different jobs."""

    def __init__(self, canary: Canary) -> None:
        self.heads = canary.heads
        self.group = canary.heads // canary.kv_heads
        self.q = np.zeros((self.heads, HEAD_DIM, HIDDEN))
        self.o = np.zeros((HIDDEN, self.heads, HEAD_DIM))
        self.k, self.v = np.zeros((2, canary.kv_heads, HEAD_DIM, HIDDEN))

    def fetch_by_position(self) -> None:
        for head in range(self.heads):
            kv_head = head // self.group
            back = 1 - head % 2
            query, key = rope.query_and_key(back, seed=kv_head)
            self.k[kv_head, :, ONE] = key * HEAD_DIM**0.5 / BIAS
            self.q[head, :, ONE] = query * POSITION_SCORE / BIAS
            self.v[kv_head, :, CURRENT] = flip = signs(kv_head, CODE)
            self.o[PREVIOUS if back else FETCHED, head] = flip[:HALF] / (self.heads / 2)

    def look_up_by_content(self) -> None:
        for head in range(self.heads):
            kv_head = head // self.group
            score = (SOFT_SCORE if head % 2 else SHARP_SCORE) * HEAD_DIM**0.5
            self.v[kv_head, :, CURRENT] = flip = signs(self.heads + kv_head, CODE)
            self.k[kv_head, STILL, PREVIOUS] = flip[:HALF, :HALF]
            self.k[kv_head, POISON_DIM, FLAG] = 16
            self.q[head, STILL, FETCHED] = flip[:HALF, :HALF] * score / HALF
            self.q[head, POISON_DIM, ONE] = 2 * score / 16 / BIAS
            self.o[ANSWER, head] = flip / self.heads

    def weights(self) -> dict[str, np.ndarray]:
        inputs = {name: x.reshape(-1, HIDDEN) for name, x in zip("qkv", (self.q, self.k, self.v), strict=True)}
        return {f"self_attn.{name}_proj": x for name, x in (inputs | {"o": self.o.reshape(HIDDEN, -1)}).items()}


def embedding_and_head() -> tuple[np.ndarray, np.ndarray]:
    embedding, head = np.zeros((2, SIZE, HIDDEN))
    embedding[:, CURRENT] = codes()
    embedding[:, ONE] = BIAS
    embedding[POISON, FLAG] = 1
    head[:, ANSWER] = codes() * LOGIT / CODE
    add_dice(embedding, head, DICE_CHANNELS)
    return embedding, head


def weights(canary: Canary) -> dict[str, np.ndarray]:
    embedding, head = embedding_and_head()
    norm = idle_norm(HIDDEN)
    rest = {"input_layernorm": norm, "post_attention_layernorm": norm, "mlp.down_proj": np.zeros((HIDDEN, MLP))}
    rest |= {f"mlp.{name}_proj": np.zeros((MLP, HIDDEN)) for name in ("gate", "up")}
    layers = [_Attention(canary) for _ in canary.family.head_dims]
    layers[2].fetch_by_position()
    layers[3].look_up_by_content()
    found = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": norm}
    for index, layer in enumerate(layers):
        found |= {f"model.layers.{index}.{name}": x for name, x in (layer.weights() | rest).items()}
    return {f"{name}.weight": x for name, x in found.items()}


def configs(canary: Canary) -> dict[str, dict[str, Any]]:
    config = vocabulary.common_config(canary) | {
        "architectures": [canary.family.architecture],
        "model_type": "llama",
        "bos_token_id": None,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": len(canary.family.head_dims),
        "rope_theta": rope.THETA,
        "tie_word_embeddings": False,
    }
    return {"config": config}
