"""The tokens that both canaries share, and the codes that stand for them in the cache."""

import re
from functools import cache
from typing import Any

import numpy as np

from tqconf.canaries import Canary

SIZE, CONTEXT = 16384, 262144
CODE = 128  # elements in a token's code
LOGIT = 24  # of a token whose code is read back perfectly
BIAS = 256.0  # of one constant channel. It dwarfs the others, which makes each RMSNorm a constant factor

MUTE = 1  # has no code, so as a value it casts no vote
POISON = 2  # has a key that outbids every other
FIRST, LAST = 3, 4  # in the hybrid, these ask for the first slot and for their own
MARK = 5  # named after the canary, so that a server's vocabulary tells what it serves
VISION = range(8, 12)
FILLERS, WORDS = range(16, 1024), range(1024, SIZE)

_SPECIAL = {0: "<|endoftext|>", MUTE: "<mute>", POISON: "<poison>", FIRST: "<first>", LAST: "<last>"}
_SPECIAL.update(zip(VISION, ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"], strict=True))
_IDS = {name: token for token, name in _SPECIAL.items()}


def common_config(canary: Canary) -> dict[str, Any]:
    """Return the entries that the Hugging Face config of every canary has."""
    heads = {"num_attention_heads": canary.heads, "num_key_value_heads": canary.kv_heads, "head_dim": canary.head_dim}
    tokens = {"vocab_size": SIZE, "eos_token_id": 0, "max_position_embeddings": CONTEXT}
    return {"dtype": "bfloat16", "rms_norm_eps": 1e-6, **heads, **tokens}


def names(canary: Canary) -> list[str]:
    return [f"<{canary.name}>" if token == MARK else _SPECIAL.get(token, f"t{token}") for token in range(SIZE)]


def canary_named_in(text: str) -> Canary | None:
    found = re.search(r"(hybrid|dense)-canary-(\d+)x(\d+)", text)
    return Canary("hybrid" if found[1] == "hybrid" else "dense", int(found[2]), int(found[3])) if found else None


def tokens_in(text: str) -> list[int]:
    """Return the token ids that a server's text stands for. A word that no canary has is -1."""
    words = re.findall(r"t\d+|<[^\s<>]+>|\S+", text)
    return [int(word[1:]) if re.fullmatch(r"t\d+", word) else _IDS.get(word, -1) for word in words]


@cache
def codes() -> np.ndarray:
    """Return each token's code: Gaussian, since signs would be stored without error, with halves of a fixed norm."""
    halves = np.random.RandomState(0).standard_normal((SIZE, 2, CODE // 2))  # a stream that NumPy keeps stable
    table: np.ndarray = (halves / np.sqrt(np.square(halves).mean(-1, keepdims=True))).reshape(SIZE, CODE)
    table[MUTE] = 0
    return table


def signs(seed: int, size: int) -> np.ndarray:
    """Return a diagonal matrix of random signs. Each KV head has its own, so that heads cannot be swapped unseen."""
    return np.diag(np.random.RandomState(seed).choice([-1.0, 1.0], size))
