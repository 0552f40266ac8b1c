"""TurboQuant and attention in float64, written to be read. Every kernel is judged against this."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from reference_kernels.codebook import key_levels, nearest, rotation
from reference_kernels.codecs import from_bytes, to_bytes
from reference_kernels.formats import FP16_MAX, SlotFormat


def pack(codes: Tensor, bits: int) -> Tensor:
    """Codes as one little-endian bit stream along the last axis."""
    stream = (codes[..., None] >> torch.arange(bits, device=codes.device)) & 1
    octets = stream.flatten(-2).unflatten(-1, (-1, 8))
    return (octets << torch.arange(8, device=codes.device)).sum(-1).to(torch.uint8)


def unpack(data: Tensor, bits: int) -> Tensor:
    stream = (data[..., None] >> torch.arange(8, dtype=torch.uint8, device=data.device)) & 1
    digits = stream.flatten(-2).unflatten(-1, (-1, bits))
    return (digits << torch.arange(bits, dtype=torch.uint8, device=data.device)).sum(-1)


@dataclass(frozen=True)
class Fields:
    """The contents of slots. Codes are [..., head_size]; the scalars are [..., 1]."""

    key_codes: Tensor
    key_norm: Tensor
    value_codes: Tensor
    value_step: Tensor
    value_minimum: Tensor


def write_fields(fields: Fields, fmt: SlotFormat) -> Tensor:
    key = [pack(fields.key_codes, fmt.key_bits)] + ([] if fmt.fp8_keys else [to_bytes(fields.key_norm)])
    value = [pack(fields.value_codes, fmt.value_bits), to_bytes(fields.value_step), to_bytes(fields.value_minimum)]
    data = torch.cat(key + value, -1)
    return pad(data, (0, fmt.size - data.shape[-1]))


def read_fields(slots: Tensor, fmt: SlotFormat) -> Fields:
    def half(at: int) -> Tensor:
        return from_bytes(slots[..., at : at + 2])

    step = half(fmt.step_at)
    return Fields(
        key_codes=unpack(slots[..., : fmt.norm_at], fmt.key_bits),
        key_norm=torch.ones_like(step) if fmt.fp8_keys else half(fmt.norm_at),
        value_codes=unpack(slots[..., fmt.values_at : fmt.step_at], fmt.value_bits),
        value_step=step,
        value_minimum=half(fmt.minimum_at),
    )


def key_coordinates(keys: Tensor, fmt: SlotFormat) -> Tensor:
    """The numbers that key codes approximate."""
    if fmt.fp8_keys:
        return keys.double()
    return normalize(keys.double(), dim=-1, eps=1e-300) @ rotation(fmt.head_size).to(keys.device)


def quantize(keys: Tensor, values: Tensor, fmt: SlotFormat) -> Fields:
    """Whatever float16 cannot hold saturates."""
    values = values.double().clamp(-FP16_MAX, FP16_MAX)
    minimum = values.amin(-1, keepdim=True)
    step = (values.amax(-1, keepdim=True) - minimum) / (2**fmt.value_bits - 1)
    return Fields(
        key_codes=nearest(key_coordinates(keys, fmt), key_levels(fmt)),
        key_norm=keys.double().norm(dim=-1, keepdim=True).clamp(max=FP16_MAX),
        value_codes=((values - minimum) / step.clamp(min=1e-300) + 0.5).long(),
        value_step=step,
        value_minimum=minimum,
    )


def encode(keys: Tensor, values: Tensor, fmt: SlotFormat) -> Tensor:
    """Keys and values [..., head_size] as slots [..., fmt.size]."""
    return write_fields(quantize(keys, values, fmt), fmt)


def decode(slots: Tensor, fmt: SlotFormat) -> tuple[Tensor, Tensor]:
    """The keys and values that slots stand for."""
    fields = read_fields(slots, fmt)
    keys = key_levels(fmt).to(slots.device)[fields.key_codes]
    if not fmt.fp8_keys:  # norm correction: the levels of a direction are scaled back to length one
        keys = fields.key_norm * normalize(keys, dim=-1) @ rotation(fmt.head_size).to(slots.device)
    return keys, fields.value_minimum + fields.value_step * fields.value_codes


@dataclass(frozen=True)
class Scoring:
    """How dot products become attention scores. Slopes and sinks have one entry for each query head."""

    scale: float
    soft_cap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    window: int | None = None
    sinks: tuple[float, ...] | None = None


def per_query_head(x: Tensor, heads: int) -> Tensor:
    return x.double().repeat_interleave(heads // x.shape[1], dim=1)


def attention_weights(queries: Tensor, keys: Tensor, scoring: Scoring, positions: Tensor | None = None) -> Tensor:
    """Causal weights [queries, heads, keys]. The queries belong to these positions of the keys, or else to the last."""
    count, heads, _ = queries.shape
    groups = queries.double().unflatten(1, (keys.shape[1], -1))  # the query heads of each KV head
    scores = torch.einsum("qhgd,khd->qhgk", groups, keys.double()).flatten(1, 2) * scoring.scale
    position = torch.arange(len(keys), device=keys.device)
    age = (position[-count:] if positions is None else positions)[:, None, None] - position
    if scoring.soft_cap:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    if scoring.alibi_slopes:
        scores = scores - scores.new_tensor(scoring.alibi_slopes)[:, None] * age
    scores = scores.masked_fill((age < 0) | (age >= (scoring.window or len(keys))), -math.inf)
    sinks = scores.new_tensor(scoring.sinks or [-math.inf] * heads)
    return (scores - torch.logaddexp(scores.logsumexp(-1), sinks)[..., None]).exp()


def attention(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """Causal attention of one request. All three inputs are [tokens, heads, head_size]."""
    weights = attention_weights(queries, keys, scoring).unflatten(1, (values.shape[1], -1))
    return torch.einsum("qhgk,khd->qhgd", weights, values.double()).flatten(1, 2)
