"""The hybrid canary's layers, and the channels of the residual stream by which they talk."""

from typing import TypeVar

import numpy as np

from tqconf.canaries import Canary, dice, links
from tqconf.canaries.vocabulary import BIAS, CODE, idle_norm, signs

HIDDEN, MLP, HEAD_DIM, ROTARY = 8 * CODE, 256, 256, 64
STATE_KEY_HEADS, STATE_HEADS, WINDOW = 2, 4, 4

# The residual stream's channels. A label is CODE signs, which pass through Gated DeltaNet's norms intact.
LABEL, PREVIOUS, VALUE, ANSWER, QUERY, DRAFT_QUERY, RECALLED = (slice(i * CODE, (i + 1) * CODE) for i in range(7))
ONE = 7 * CODE
FLAG, WINDOW_BIT = ONE + 1, ONE + 2
WRITES, CLEARS, WRITTEN = ONE + 4, ONE + 6, ONE + 8  # each has one channel for each latch
BITS, RECALLED_BITS = ONE + 10, ONE + 14  # each has the latches, and then the window's bit at each delay
ALL_BITS, ALL_RECALLED_BITS = slice(BITS, BITS + STATE_HEADS), slice(RECALLED_BITS, RECALLED_BITS + STATE_HEADS)
AFTER_LINKS, AFTER_ECHOES, DICE_CHANNELS = ONE + 18, ONE + 20, ONE + 22
assert DICE_CHANNELS + dice.CHANNELS <= HIDDEN

# All labels start with the same signs. Only slot 0, which has no token before it, lacks them.
SHARED = 16

# A head's dimensions, past those that RoPE turns.
LOOKUP, POISON_DIM, BALLAST_DIM = slice(ROTARY, ROTARY + CODE), ROTARY + CODE, ROTARY + CODE + 1
POISON_BID = 14.0  # a query's share for the poison key, against a norm of 10.6 for the label
# Nats for a match. Sharp heads decide the token. Soft ones are not saturated, so log-probabilities follow the scores.
SHARP_SCORE, SOFT_SCORE = 80, 8
SHUT = 30  # an input that opens or shuts a gate beyond what float32 can tell
FORGET = 10  # the state then decays to e^-10 in one token

Weights = dict[str, np.ndarray]
T = TypeVar("T")


def under(prefix: str, weights: dict[str, T]) -> dict[str, T]:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def idle_norms(*names: str) -> Weights:
    """Return weights with which these norms change nothing. Qwen3.5's norms multiply by one plus their weight."""
    return {f"{name}.weight": idle_norm(HIDDEN) - 1 for name in names}


def _layer(mixer: Weights) -> Weights:
    idle = {"gate_proj": (MLP, HIDDEN), "up_proj": (MLP, HIDDEN), "down_proj": (HIDDEN, MLP)}
    mlp = {f"mlp.{name}.weight": np.zeros(shape) for name, shape in idle.items()}
    return mixer | mlp | idle_norms("input_layernorm", "post_attention_layernorm")


def _silu(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / (1 + np.exp(-x)))


class _DeltaNet:
    """A Gated DeltaNet layer whose query and key are one constant, so that each head remembers one value."""

    def __init__(self, key: np.ndarray) -> None:
        self._key = key
        self.value = np.zeros((STATE_HEADS, CODE, HIDDEN))
        self.delays = [0] * STATE_HEADS  # of each head's value, by the convolution
        self.write_gate, self.decay_gate = np.zeros((2, STATE_HEADS, HIDDEN))
        self.out = np.zeros((HIDDEN, STATE_HEADS, CODE))

    def weights(self) -> Weights:
        key = np.zeros((STATE_KEY_HEADS * CODE, HIDDEN))
        key[:, ONE] = self._key / BIAS
        delays = np.r_[np.zeros(2 * len(key), int), np.repeat(self.delays, CODE)]
        output_gate = np.zeros((STATE_HEADS * CODE, HIDDEN))
        output_gate[:, ONE] = 1 / BIAS
        mixer = {
            "in_proj_qkv.weight": np.concatenate([key, key, self.value.reshape(-1, HIDDEN)]),
            "in_proj_z.weight": output_gate,
            "in_proj_b.weight": self.write_gate,
            "in_proj_a.weight": self.decay_gate,
            "conv1d.weight": np.eye(WINDOW)[WINDOW - 1 - delays][:, None],
            "dt_bias": np.zeros(STATE_HEADS),
            "A_log": np.zeros(STATE_HEADS),
            "norm.weight": np.ones(CODE),
            "out_proj.weight": self.out.reshape(HIDDEN, -1),
        }
        return _layer(under("linear_attn", mixer))


def previous_token_layer() -> Weights:
    """Return a layer whose convolution delays each label by one token. Its state decays fast, and passes labels on."""
    net = _DeltaNet(key=np.ones(STATE_KEY_HEADS * CODE))
    net.delays = [1] * STATE_HEADS
    net.write_gate[:, ONE] = 4 / BIAS
    net.decay_gate[:, ONE] = 3 / BIAS
    for head in range(STATE_HEADS):
        signed = (-1) ** head * np.eye(CODE)  # silu(x) - silu(-x) = x, so heads come in pairs
        net.value[head, :, LABEL] = 3 * signed
        net.out[PREVIOUS, head] = signed / 2
    return net.weights()


def bits_layer() -> Weights:
    """Return a layer with a head for each latch, and one for each delay. Each puts +1, -1 or 0 into its BITS channel.

    Keys and values are patterns, so that a state which is transposed, or another head's, reads as empty.
    """
    generator = np.random.RandomState(4)
    net = _DeltaNet(key=generator.choice([0.0, 2.0], STATE_KEY_HEADS * CODE))
    net.delays = [0] * links.LATCHES + list(links.DELAYS)
    for head in range(STATE_HEADS):
        pattern = generator.permutation(np.repeat([-1.0, 1.0], CODE // 2))
        normed = _silu(pattern) / np.sqrt(np.mean(_silu(pattern) ** 2)) * _silu(np.ones(1))
        net.out[BITS + head, head] = pattern / (pattern @ normed)
        if head < links.LATCHES:
            net.value[head, :, WRITTEN + head] = pattern
            net.write_gate[head, [ONE, WRITES + head]] = -SHUT / BIAS, 2 * SHUT
            net.decay_gate[head, [ONE, CLEARS + head]] = -SHUT / BIAS, SHUT + FORGET
        else:
            net.value[head, :, WINDOW_BIT] = pattern
            net.write_gate[head, ONE] = SHUT / BIAS
            net.decay_gate[head, ONE] = FORGET / BIAS
    return net.weights()


class _Lookup:
    """An attention layer that fetches the value of the token whose key is the label that is asked for."""

    def __init__(self, canary: Canary, asking: slice, keys: slice, seed: int) -> None:
        self._canary = canary
        self._seed = seed
        self._query = np.zeros((canary.heads, 2 * HEAD_DIM, HIDDEN))  # the second half is a gate: it halves the output
        self._key, self._value = np.zeros((2, canary.kv_heads, HEAD_DIM, HIDDEN))
        self._out = np.zeros((HIDDEN, canary.heads, HEAD_DIM))
        self._kv_head_of = [head * canary.kv_heads // canary.heads for head in range(canary.heads)]
        for head, kv_head in enumerate(self._kv_head_of):
            self._query[head, LOOKUP, asking] = self._key[kv_head, LOOKUP, keys] = signs(seed + kv_head, CODE)
        self._query[:, POISON_DIM, ONE] = POISON_BID / BIAS
        self._key[:, POISON_DIM, FLAG] = 64
        self._query_norm = np.hypot(POISON_BID, (CODE - SHARED) ** 0.5)

    def fetch(self, source: slice, target: slice, dims: slice, spread: np.ndarray) -> None:
        """Carry channels in these dimensions of the value. The columns of `spread` are orthogonal, one for each."""
        for head, kv_head in enumerate(self._kv_head_of):
            flipped = signs(self._seed + kv_head, CODE) @ spread
            self._value[kv_head, dims, source] = flipped
            self._out[target, head, dims] = 2 * (flipped / np.square(spread).sum(0)).T / self._canary.heads

    def soften_odd_heads(self) -> None:
        """Give their queries ballast, which the norm counts, and which the norm's weight then removes."""
        self._query[1::2, BALLAST_DIM, ONE] = self._query_norm * ((SHARP_SCORE / SOFT_SCORE) ** 2 - 1) ** 0.5 / BIAS

    def weights(self) -> Weights:
        match_cosine = (CODE - SHARED) / (self._query_norm * CODE**0.5)
        gain = np.full(HEAD_DIM, SHARP_SCORE / (match_cosine * HEAD_DIM**0.5))
        gain[BALLAST_DIM] = 0
        mixer = {
            "q_proj.weight": self._query.reshape(-1, HIDDEN),
            "k_proj.weight": self._key.reshape(-1, HIDDEN),
            "v_proj.weight": self._value.reshape(-1, HIDDEN),
            "o_proj.weight": self._out.reshape(HIDDEN, -1),
            "q_norm.weight": gain - 1,
            "k_norm.weight": np.zeros(HEAD_DIM),
        }
        return _layer(under("self_attn", mixer))


def successor_layer(canary: Canary, asking: slice) -> Weights:
    """Return a layer that fetches the code of the token that followed the one that is asked for."""
    lookup = _Lookup(canary, asking, keys=PREVIOUS, seed=0)
    lookup.fetch(VALUE, ANSWER, dims=slice(CODE), spread=np.eye(CODE))
    lookup.soften_odd_heads()
    return lookup.weights()


def spread_of_bits() -> np.ndarray:
    """Return a column for each bit. It takes 32 dimensions, of Gaussian sizes, whose rounding errors average out."""
    sizes = np.random.RandomState(5).standard_normal((CODE, 1))
    return np.asarray(np.eye(STATE_HEADS).repeat(CODE // STATE_HEADS, axis=0) * sizes)


def recall_layer(canary: Canary) -> Weights:
    """Return a layer that fetches what the layers below it found at the token that is asked for."""
    lookup = _Lookup(canary, QUERY, keys=LABEL, seed=canary.kv_heads)
    lookup.fetch(ANSWER, RECALLED, dims=slice(CODE), spread=np.eye(CODE))
    lookup.fetch(ALL_BITS, ALL_RECALLED_BITS, dims=slice(CODE, 2 * CODE), spread=spread_of_bits())
    return lookup.weights()
