"""Judge a row that is too large for the oracle: by a sample of its new tokens, and one head at a time."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from reference_kernels import oracle
from tqconf.attention.checks.output import Expectation, expect
from tqconf.attention.engine_driver import Step, StepRow

MOST_WEIGHTS = 2**23  # in one call of the oracle, which holds several float64 tensors of that size
PIECE_TOKENS = 2**14  # that are decoded at once


def is_large(row: StepRow) -> bool:
    tokens, heads, head_size = row.queries.shape
    return len(row.context) * heads * max(tokens, head_size / 8) > MOST_WEIGHTS


def sampled_tokens(row: StepRow) -> Tensor:
    """Choose new tokens: the first and last, those on both sides of each power of two, and the rest spread evenly."""
    count = len(row.queries)
    edges = {0, count - 1, *(2**power + step for power in range(4, 20) for step in (-1, 0))}
    spread = max(MOST_WEIGHTS // len(row.context) - len(edges), 16)
    golden = {int(index * 0.6180339887 % 1 * count) for index in range(spread)}  # aligned with no tile size
    return torch.tensor(sorted(token for token in edges | golden if token < count), device=row.queries.device)


def _decoded(step: Step, slots: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = torch.empty(2, len(slots), 1, step.layer.head_size, dtype=torch.float64, device=slots.device)
    for start in range(0, len(slots), PIECE_TOKENS):
        piece = slice(start, start + PIECE_TOKENS)
        keys[piece], values[piece] = oracle.decode(slots[piece], step.format)
    return keys, values


def expect_sample(step: Step, row: StepRow, tokens: Tensor, first_slot: int) -> list[Expectation]:
    """Return the oracle's output for these new tokens: with the new keys and values as stored, and with them raw."""
    layer = step.layer
    one_head = replace(layer, query_heads=1, kv_heads=1)
    group = layer.query_heads // layer.kv_heads
    positions = tokens + row.cached - first_slot
    expect_head = partial(expect, layer=one_head, positions=positions, common=step.common)
    stored: list[Expectation] = []
    raw: list[Expectation] = []
    for kv_head in range(layer.kv_heads):
        keys, values = _decoded(step, row.context[first_slot:, kv_head, None])
        queries = row.queries[tokens, kv_head * group : (kv_head + 1) * group].split(1, dim=1)
        stored += [expect_head(query, keys, values) for query in queries]
        keys[-len(row.keys) :, 0], values[-len(row.keys) :, 0] = row.keys[:, kv_head], row.values[:, kv_head]
        raw += [expect_head(query, keys, values) for query in queries]
    return [
        Expectation(torch.cat([head.output for head in heads], dim=1), torch.cat([head.noise for head in heads], dim=1))
        for heads in (stored, raw)
    ]
