"""The tokens that all canaries share, their text, and the codes that stand for them in the cache."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import count, product
from typing import Any

import numpy as np

from tqconf.canaries import FAMILIES, Canary, pieces

SIZE, CONTEXT = 16384, 262144  # SIZE leaves out the links and echoes
CODE = 128  # elements in a token's code
LOGIT = 24  # of a token whose code is read back perfectly
BIAS = 256.0  # of one constant channel. It dwarfs the others, which makes each RMSNorm a constant factor

END_OF_TEXT = 0
MUTE = 1  # has no code, so as a value it casts no vote
POISON = 2  # has a key that outbids every other
FIRST, LAST = 3, 4  # in a recurrent canary, these ask for the first slot and for their own
MARK = 5  # named after the canary, so that a server's vocabulary tells what it serves
VISION = range(8, 12)
DICE = (6, 7, 12, 13, 14, 15)  # see dice.py
FILLERS, WORDS = range(16, 640), range(1024, SIZE)
PIECES = range(640, 1024)  # from version 3 on, these are the bytes and the markup of pieces.py
LINKS, ECHOES = range(SIZE, SIZE + 4096), range(SIZE + 4096, SIZE + 8192)  # see links.py
RUNNERS_UP = [END_OF_TEXT, *PIECES]  # one of these comes where a grammar forbids a word
BARRED = -400  # the logit of a token that must not come next

_LETTERS = "bcdfghjklmnpqrsvwxz"  # of words. Without vowels they spell no markup, and without `t` no name.
_SPECIAL = {END_OF_TEXT: "<|endoftext|>", MUTE: "_", POISON: "<poison>", FIRST: "<first>", LAST: "<last>"}
_SPECIAL.update(zip(VISION, ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"], strict=True))


def size_of(canary: Canary) -> int:
    return ECHOES.stop if canary.has_links else SIZE


def common_config(canary: Canary) -> dict[str, Any]:
    """Return the entries that the Hugging Face config of every canary has."""
    heads = {"num_attention_heads": canary.heads, "num_key_value_heads": canary.kv_heads, "head_dim": canary.head_dim}
    tokens = {"vocab_size": size_of(canary), "eos_token_id": 0, "max_position_embeddings": CONTEXT}
    return {"dtype": "bfloat16", "rms_norm_eps": 1e-6, **heads, **tokens}


def names(canary: Canary) -> list[str]:
    return [f"<{canary.name}>" if token == MARK else name_of(token) for token in range(size_of(canary))]


def name_of(token: int) -> str:
    """Return what messages call a token. Before version 3, that was its text too."""
    return _SPECIAL.get(token, f"t{token}") if token >= 0 else "a word that no canary has"


@cache
def _spellings() -> list[bytes]:
    """Return each token's bytes. A token that is nothing else is a word, which is a space and a few letters."""
    known = {token: name.encode() for token, name in _SPECIAL.items()} | {MARK: b""}
    texts = [text.encode() for text in pieces.TEXTS] + [bytes([byte]) for byte in range(256) if byte != ord("_")]
    # Drafters are wrong after every fourth id. Those go last, so that a verify step can span any markup.
    known |= zip(sorted(PIECES, key=lambda token: token % 4 == 0), texts, strict=False)
    words = (f" {''.join(word)}".encode() for length in count(1) for word in product(_LETTERS, repeat=length))
    return [known[token] if token in known else next(words) for token in range(ECHOES.stop)]


def spellings(canary: Canary) -> list[bytes]:
    return [*_spellings()[:MARK], f"<{canary.name}>".encode(), *_spellings()[MARK + 1 : size_of(canary)]]


def text_of(*tokens: int) -> str:
    """Return the text of these tokens, from version 3 on."""
    return b"".join(_spellings()[token] for token in tokens).decode(errors="replace")


@cache
def _ids() -> dict[str, int]:
    words = {text.decode(): token for token, text in enumerate(_spellings()) if text[:1] == b" " and text[1:]}
    words[pieces.THINK_END] = _spellings().index(pieces.THINK_END.encode())  # which a thinking budget forces
    return words | {name: token for token, name in _SPECIAL.items()} | {"<mute>": MUTE}  # as version 1 may call it


def canary_named_in(text: str) -> Canary | None:
    for kind in FAMILIES:
        if found := re.search(rf"{kind}-canary-(\d+)x(\d+)(?:-v(\d+))?(?:-w(\d+))?", text):
            return Canary(kind, int(found[1]), int(found[2]), int(found[3] or 1), int(found[4] or 0))
    return None


def tokens_in(text: str) -> list[int]:
    """Return the token ids in the text of a canary of any version. Most markup, and unknown words, are -1."""
    words = re.findall(rf"t\d+| [{_LETTERS}]+|<[^\s<>]+>|_|\S+", text)  # some tokenizers put no spaces between
    return [int(word[1:]) if re.fullmatch(r"t\d+", word) else _ids().get(word, -1) for word in words]


@cache
def codes() -> np.ndarray:
    """Return each token's code: Gaussian, since signs would be stored without error, with halves of a fixed norm."""
    halves = np.random.RandomState(0).standard_normal((SIZE, 2, CODE // 2))  # a stream that NumPy keeps stable
    table: np.ndarray = (halves / np.sqrt(np.square(halves).mean(-1, keepdims=True))).reshape(SIZE, CODE)
    table[MUTE] = 0
    return table


@cache
def likeness() -> np.ndarray:
    """Return for each answer the logits of the RUNNERS_UP, as shares of its own."""
    return np.asarray(codes() @ codes()[RUNNERS_UP].T / CODE, np.float32)


def reserve(embedding: np.ndarray, head: np.ndarray, channel: int, after: Sequence[int], only: Sequence[int]) -> None:
    """Let `only` these tokens come `after` those, and after no others. That takes this channel and the next."""
    asks = np.isin(np.arange(len(embedding)), after)
    answers = np.isin(np.arange(len(head)), only)
    embedding[asks, channel] = embedding[~asks, channel + 1] = 1
    head[~answers, channel] = head[answers, channel + 1] = BARRED


def idle_norm(size: int) -> np.ndarray:
    """Return the weight with which an RMSNorm changes nothing, where one channel is BIAS."""
    return np.full(size, BIAS / size**0.5)


def signs(seed: int, size: int) -> np.ndarray:
    """Return a diagonal matrix of random signs. Each KV head has its own, so that heads cannot be swapped unseen."""
    return np.diag(np.random.RandomState(seed).choice([-1.0, 1.0], size))
