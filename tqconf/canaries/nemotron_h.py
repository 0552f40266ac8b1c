"""The Nemotron-H canary. It follows the hybrid canary's rule, with Mamba-2 in place of Gated DeltaNet.

Its attention has no RoPE, and heads of 128. That is too narrow for a code and the bits, so two layers do the recall.
"""

from typing import Any

import numpy as np

from tqconf.canaries import Canary, hybrid, links, vocabulary
from tqconf.canaries import hybrid_layers as channels
from tqconf.canaries.hybrid_layers import FORGET, HIDDEN, ONE, SHARED, SHUT, WINDOW, Weights, under
from tqconf.canaries.vocabulary import BIAS, CODE, idle_norm, signs

PATTERN = "M*M**"
STATE_HEADS, STATE_HEAD_DIM, STATE_SIZE, GROUPS = 16, 64, 128, 2
INNER = STATE_HEADS * STATE_HEAD_DIM
GROUP_HEADS = STATE_HEADS // GROUPS
BALLAST = (
    64.0  # the output of each group's last head. It dwarfs the others, which makes the gated norm a constant factor
)
POISON_DIM = 0  # of an attention head. It takes the place of one of the signs that all labels share.
STEP = float(np.log(np.e - 1))  # softplus makes this a time step of 1


class _Mamba:
    """A Mamba-2 layer whose B and C are one constant, so that each head remembers one value."""

    def __init__(self) -> None:
        self._value = np.zeros((STATE_HEADS, STATE_HEAD_DIM, HIDDEN))
        self._delays = np.zeros(STATE_HEADS, int)  # of each head's value, by the convolution
        self._step = np.zeros((STATE_HEADS, HIDDEN))
        self._step[:, ONE] = STEP / BIAS
        self._out = np.zeros((HIDDEN, STATE_HEADS, STATE_HEAD_DIM))
        self._value[GROUP_HEADS - 1 :: GROUP_HEADS, :, ONE] = BALLAST / BIAS

    def delay_label(self) -> None:
        """Hand each position the label of the token before it. silu(x) - silu(-x) = x, so heads come in pairs."""
        for group, half in enumerate(np.split(np.eye(CODE), GROUPS)):
            for head, sign in enumerate((1, -1), start=group * GROUP_HEADS):
                self._value[head, :, channels.LABEL] = sign * half
                self._out[channels.PREVIOUS, head] = sign * half.T
                self._delays[head] = 1

    def keep_bits(self) -> None:
        """Put each latch, and the window's bit at each delay, into its BITS channel as +1, -1 or 0."""
        generator = np.random.RandomState(4)
        for bit in range(channels.STATE_HEADS):
            head = bit % GROUPS * GROUP_HEADS + bit // GROUPS
            pattern = generator.permutation(np.repeat([-1.0, 1.0], STATE_HEAD_DIM // 2))
            self._out[channels.BITS + bit, head] = pattern / (STATE_HEAD_DIM / 2)
            if bit < links.LATCHES:  # with a time step of 0, the state neither decays nor takes a value
                self._value[head, :, channels.WRITTEN + bit] = pattern
                self._step[head, ONE] = -SHUT / BIAS
                self._step[head, [channels.WRITES + bit, channels.CLEARS + bit]] = SHUT + STEP
            else:
                self._value[head, :, channels.WINDOW_BIT] = pattern
                self._delays[head] = links.DELAYS[bit - links.LATCHES]

    def weights(self) -> Weights:
        # Each group has its own half of the state, so that a state which is transposed, or another group's, is empty.
        used = np.random.RandomState(6).permutation(np.arange(STATE_SIZE) % GROUPS) == np.arange(GROUPS)[:, None]
        key = np.zeros((GROUPS * STATE_SIZE, HIDDEN))
        key[:, ONE] = used.ravel() / BIAS
        gate = np.zeros((INNER, HIDDEN))
        gate[:, ONE] = 1 / BIAS
        delays = np.r_[self._delays.repeat(STATE_HEAD_DIM), np.zeros(2 * len(key), int)]
        return {
            "in_proj.weight": np.concatenate([gate, self._value.reshape(INNER, HIDDEN), key, key, self._step]),
            "conv1d.weight": np.eye(WINDOW)[WINDOW - 1 - delays][:, None],
            "conv1d.bias": np.zeros(len(delays)),
            "dt_bias": np.zeros(STATE_HEADS),
            "A_log": np.full(STATE_HEADS, np.log(FORGET)),
            "D": np.zeros(STATE_HEADS),
            "norm.weight": np.full(INNER, BALLAST / GROUP_HEADS**0.5),
            "out_proj.weight": self._out.reshape(HIDDEN, INNER),
        }


def _lookup(canary: Canary, keys: slice, source: slice, target: slice, spread: np.ndarray, *, soft: bool) -> Weights:
    """Return attention that carries `source` from the token whose `keys` are the label that is asked for.

    The columns of `spread` are orthogonal, one for each channel. With `soft`, odd heads are not saturated.
    """
    query, out = np.zeros((canary.heads, CODE, HIDDEN)), np.zeros((HIDDEN, canary.heads, CODE))
    key, value = np.zeros((2, canary.kv_heads, CODE, HIDDEN))
    for head in range(canary.heads):
        kv_head = head * canary.kv_heads // canary.heads
        score = (channels.SOFT_SCORE if soft and head % 2 else channels.SHARP_SCORE) * CODE**0.5
        flip = signs(target.start + kv_head, CODE)
        key[kv_head, :, keys] = flip
        query[head, :, channels.QUERY] = flip * score / (CODE - SHARED)
        key[kv_head, POISON_DIM] = query[head, POISON_DIM] = 0
        key[kv_head, POISON_DIM, channels.FLAG] = 32
        query[head, POISON_DIM, ONE] = 2 * score / 32 / BIAS
        value[kv_head, :, source] = flipped = flip @ spread
        out[target, head] = (flipped / np.square(spread).sum(0)).T / canary.heads
    inputs = {name: x.reshape(-1, HIDDEN) for name, x in zip("qkv", (query, key, value), strict=True)}
    return {f"{name}_proj.weight": x for name, x in (inputs | {"o": out.reshape(HIDDEN, -1)}).items()}


def weights(canary: Canary) -> Weights:
    embedding, head = hybrid.embedding_and_head()
    previous_token, bits = _Mamba(), _Mamba()
    previous_token.delay_label()
    bits.keep_bits()
    whole, spread = np.eye(CODE), channels.spread_of_bits()
    mixers = [
        previous_token.weights(),
        _lookup(canary, channels.PREVIOUS, channels.VALUE, channels.ANSWER, whole, soft=True),
        bits.weights(),
        _lookup(canary, channels.LABEL, channels.ANSWER, channels.RECALLED, whole, soft=False),
        _lookup(canary, channels.LABEL, channels.ALL_BITS, channels.ALL_RECALLED_BITS, spread, soft=False),
    ]
    model = {"embeddings.weight": embedding, "norm_f.weight": idle_norm(HIDDEN)}
    for index, mixer in enumerate(mixers):
        model |= under(f"layers.{index}", under("mixer", mixer) | {"norm.weight": idle_norm(HIDDEN)})
    return {"lm_head.weight": head} | under("backbone", model)


def configs(canary: Canary) -> dict[str, dict[str, Any]]:
    config = vocabulary.common_config(canary) | {
        "architectures": [canary.family.architecture],
        "model_type": "nemotron_h",
        "bos_token_id": None,
        "hidden_size": HIDDEN,
        "intermediate_size": channels.MLP,
        "num_hidden_layers": len(PATTERN),
        "hybrid_override_pattern": PATTERN,
        "layer_norm_epsilon": 1e-6,
        "mamba_num_heads": STATE_HEADS,
        "mamba_head_dim": STATE_HEAD_DIM,
        "ssm_state_size": STATE_SIZE,
        "n_groups": GROUPS,
        "conv_kernel": WINDOW,
        "mamba_ssm_cache_dtype": "float32",
        "tie_word_embeddings": False,
    }
    return {"config": config}
