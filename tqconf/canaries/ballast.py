"""The hybrid canary with Qwen3.6-27B's proportions, so that a step's time is the GPU's and not the host's.

It has that model's 64 layers and its heads. Four layers are the small canary's, padded with zeros. The others are
ballast: they write nothing to the residual stream, so they take a real layer's time and change no answer.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reference_kernels.formats import SlotFormat
from tqconf.canaries import Canary, hybrid, vocabulary
from tqconf.canaries import hybrid_layers as small
from tqconf.canaries.hybrid_layers import Weights, under
from tqconf.canaries.sparse_file import Filled, Sparse
from tqconf.canaries.vocabulary import CODE

# Hidden sizes. With the first, the weights have 15 GiB in bfloat16, as the real model's have at 4 bits.
WIDTHS = (2560, 2048, 1536, 1024)
MLP_OVER_HIDDEN = 3.4
GROUPS = 16
GROUP = ("linear_attention", "linear_attention", "linear_attention", "full_attention")
STATE_KEY_HEADS, STATE_HEADS = 16, 48
STATE_BYTES = GROUPS * 3 * STATE_HEADS * CODE * CODE * 4  # of one request, in all layers

_LAYERS = "model.language_model.layers"
_LOOKUP = ("self_attn.k_proj.weight", "self_attn.v_proj.weight")


@dataclass(frozen=True)
class _Axis:
    """One axis of a wide tensor, and where on it the small tensor's elements go. By default they go first."""

    size: int
    places: np.ndarray | None = None

    def each(self, elements: int) -> "_Axis":
        """Return the axis on which each place of this one has so many elements."""
        assert self.places is not None
        return _Axis(self.size * elements, (self.places[:, None] * elements + np.arange(elements)).flatten())

    def then(self, other: "_Axis") -> "_Axis":
        assert self.places is not None
        assert other.places is not None
        return _Axis(self.size + other.size, np.r_[self.places, self.size + other.places])


def _value_heads() -> _Axis:
    """Return places at which each of the small canary's value heads keeps its key head."""
    key_head, within = np.divmod(np.arange(small.STATE_HEADS), small.STATE_HEADS // small.STATE_KEY_HEADS)
    return _Axis(STATE_HEADS, key_head * (STATE_HEADS // STATE_KEY_HEADS) + within)


def _mlp_size(hidden: int) -> int:
    return round(hidden * MLP_OVER_HIDDEN / 256) * 256


def _layer_axes(canary: Canary) -> dict[str, dict[str, tuple[_Axis, ...]]]:
    """Return the axes of each tensor in a layer, for both types of layer."""
    hidden = _Axis(canary.width)
    mlp = _Axis(_mlp_size(canary.width))
    heads = _value_heads()
    keys = _Axis(STATE_KEY_HEADS, np.arange(small.STATE_KEY_HEADS)).each(CODE)
    values = heads.each(CODE)
    convolved = keys.then(keys).then(values)
    kv = _Axis(canary.kv_heads * small.HEAD_DIM)
    common: dict[str, tuple[_Axis, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    recurrent: dict[str, tuple[_Axis, ...]] = {
        "linear_attn.in_proj_qkv.weight": (convolved, hidden),
        "linear_attn.in_proj_z.weight": (values, hidden),
        "linear_attn.in_proj_b.weight": (heads, hidden),
        "linear_attn.in_proj_a.weight": (heads, hidden),
        "linear_attn.conv1d.weight": (convolved, _Axis(1), _Axis(small.WINDOW)),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.A_log": (heads,),
        "linear_attn.norm.weight": (_Axis(CODE),),
        "linear_attn.out_proj.weight": (hidden, values),
    }
    attention: dict[str, tuple[_Axis, ...]] = {
        "self_attn.q_proj.weight": (_Axis(canary.heads * 2 * small.HEAD_DIM), hidden),
        "self_attn.k_proj.weight": (kv, hidden),
        "self_attn.v_proj.weight": (kv, hidden),
        "self_attn.o_proj.weight": (hidden, _Axis(canary.heads * small.HEAD_DIM)),
        "self_attn.q_norm.weight": (_Axis(small.HEAD_DIM),),
        "self_attn.k_norm.weight": (_Axis(small.HEAD_DIM),),
    }
    return {"linear_attention": common | recurrent, "full_attention": common | attention}


def _widened(tensor: np.ndarray | None, axes: tuple[_Axis, ...]) -> Sparse:
    shape = tuple(axis.size for axis in axes)
    if tensor is None:
        return Sparse(shape)
    places = [np.arange(n) if axis.places is None else axis.places for axis, n in zip(axes, tensor.shape, strict=True)]
    return Sparse(shape, Filled(tensor, tuple(places)))


def _widened_layer(layer: Weights, axes: dict[str, tuple[_Axis, ...]]) -> dict[str, Sparse]:
    return {name: _widened(layer.get(name), axes[name]) for name in axes}


def _within(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(f"{prefix}."): x for name, x in weights.items() if name.startswith(f"{prefix}.")}


def _with_norms_for(width: int, weights: Weights) -> Weights:
    """Return the weights with those norms over the residual stream that change nothing at this width."""
    idle = vocabulary.idle_norm(width)[: small.HIDDEN] - 1
    return {name: idle if x.shape == (small.HIDDEN,) else x for name, x in weights.items()}


def weights(canary: Canary, groups: int = GROUPS) -> dict[str, Sparse]:
    """Return the tensors. The small canary's first two layers are in the first group, and the others in the last."""
    live = _with_norms_for(canary.width, hybrid.weights(replace(canary, width=0)))
    layer_types = GROUP * groups
    places = [0, len(GROUP) - 1, len(layer_types) - len(GROUP), len(layer_types) - 1]
    layers = {place: _within(f"{_LAYERS}.{index}", live) for index, place in enumerate(places)}
    # Ballast stores real keys and values, since a kernel's speed may depend on the codes that it unpacks.
    ballast = {name: layers[places[1]][name] for name in _LOOKUP}
    axes = _layer_axes(canary)
    tensors = under("mtp.layers.0", _widened_layer(_within("mtp.layers.0", live), axes["full_attention"]))
    for index, layer_type in enumerate(layer_types):
        tensors |= under(f"{_LAYERS}.{index}", _widened_layer(layers.get(index, ballast), axes[layer_type]))

    hidden = _Axis(canary.width, np.arange(small.HIDDEN))
    tensors["mtp.fc.weight"] = _widened(live["mtp.fc.weight"], (hidden, hidden.then(hidden)))
    for name in live.keys() - tensors.keys():
        if not name.startswith(_LAYERS):  # an embedding, a head or a norm
            tensors[name] = _widened(live[name], (*map(_Axis, live[name].shape[:-1]), hidden))
    return tensors


def configs(canary: Canary, groups: int = GROUPS) -> dict[str, dict[str, Any]]:
    files = hybrid.configs(canary)
    files["config"]["vision_config"]["out_hidden_size"] = canary.width
    files["config"]["text_config"] |= {
        "hidden_size": canary.width,
        "intermediate_size": _mlp_size(canary.width),
        "num_hidden_layers": len(GROUP) * groups,
        "layer_types": list(GROUP * groups),
        "linear_num_key_heads": STATE_KEY_HEADS,
        "linear_num_value_heads": STATE_HEADS,
    }
    return files


def weight_bytes(canary: Canary) -> int:
    """Return the bytes that a step reads of the layers and the head, in 16 bits."""
    axes = _layer_axes(canary)
    in_group = sum(math.prod(axis.size for axis in tensor) for layer in GROUP for tensor in axes[layer].values())
    return 2 * (GROUPS * in_group + vocabulary.size_of(canary) * canary.width)


def cache_bytes_per_token(canary: Canary, preset: str | None) -> int:
    """Return the bytes of a token's keys and values in all layers. Without a preset, they have 16 bits."""
    slot = SlotFormat.of(preset, canary.head_dim).size if preset else 2 * 2 * canary.head_dim
    return GROUPS * canary.kv_heads * slot
