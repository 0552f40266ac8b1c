"""Layers that keep symbols in vLLM's real cache tensors, where and when the real kernels would keep their numbers.

A symbol has 64 bits: a token's id, and above that a checksum of the whole text up to that token. vLLM copies, zeroes
and reuses the memory as it always does, so a symbol that is out of place shows a fault in that bookkeeping.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from tqconf.canaries.hybrid_layers import WINDOW

TOKEN_BITS = np.uint64(16)
EMPTY = np.uint64(0)  # the symbol of no text, and of zeroed memory
_NEWEST = WINDOW - 2  # the column of a convolution's state that holds the last token


def tokens_of(symbols: np.ndarray) -> np.ndarray:
    return symbols.astype(np.uint16)


def _symbols(before: np.uint64, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the symbol of each token, given that of the token before the first."""
    tokens = tokens.astype(np.uint64)
    mixed = (tokens + (positions.astype(np.uint64) + 1 << TOKEN_BITS)) * np.uint64(0x9E3779B97F4A7C15)
    checksums = np.cumsum((mixed ^ mixed >> np.uint64(29)) ** 3) + (before >> TOKEN_BITS)
    return np.asarray(checksums << TOKEN_BITS | tokens.astype(np.uint16))


class _Cells:
    """The first eight bytes of each row of a tensor, as one symbol each."""

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self._parts = tensor[..., : 8 // size].view(getattr(torch, f"uint{8 * size}")).numpy()

    def __getitem__(self, index: Any) -> Any:
        return np.ascontiguousarray(self._parts[index]).view(np.uint64)[..., 0]

    def __setitem__(self, index: Any, symbols: np.ndarray) -> None:
        self._parts[index] = np.ascontiguousarray(symbols[..., None]).view(self._parts.dtype)


@dataclass(frozen=True)
class Context:
    """What attention has read for one request."""

    rows: slice  # of the batch, which are the context's last tokens
    symbols: np.ndarray

    def intact_tokens(self) -> int:
        """Count the symbols up to the first that is not of one and the same text."""
        expected = _symbols(EMPTY, tokens_of(self.symbols), np.arange(len(self.symbols)))
        return int(np.argmin(np.append(expected == self.symbols, False)))


def _first_head(layer: Any) -> torch.Tensor:
    """Return one KV head's part of the cache as [blocks, tokens, elements], in whichever order the build has them."""
    cache: torch.Tensor = layer.kv_cache
    if cache.dim() == 5:  # keys and values lie apart
        cache = cache[0] if len(cache) == 2 else cache[:, 0]
    heads_come_first = cache.shape[1] in (layer.num_kv_heads, 2 * layer.num_kv_heads)  # nvfp4 has two slots for each
    return cache[:, 0] if heads_come_first and cache.shape[2] != layer.num_kv_heads else cache[:, :, 0]


def attend(layer: Any, metadata: Any, slots: np.ndarray, tokens: np.ndarray, positions: np.ndarray) -> list[Context]:
    """Store each token in its slot, and then read each request's context through its block table."""
    keys = _first_head(layer)
    cells, block_size = _Cells(keys), keys.shape[1]
    rows = [slice(start, stop) for start, stop in pairwise(metadata.query_start_loc.tolist())]
    padded = zip(rows, metadata.seq_lens.tolist(), metadata.block_table.numpy(), strict=False)
    requests = [(own, length, blocks) for own, length, blocks in padded if own.start < own.stop]

    def read(blocks: np.ndarray, places: np.ndarray) -> Any:
        return cells[blocks[places // block_size], places % block_size]

    # A request may find a prefix that another one stores in this very step, so the earlier positions go first.
    for own, length, blocks in sorted(requests, key=lambda request: positions[request[0].start]):
        cached = length - (own.stop - own.start)
        before = read(blocks, np.array([cached - 1]))[0] if cached > 0 else EMPTY
        stored = slots[own] >= 0
        cells[np.divmod(slots[own][stored], block_size)] = _symbols(before, tokens[own], positions[own])[stored]
    return [Context(own, read(blocks, np.arange(length))) for own, length, blocks in requests]


def _rows_of_requests(starts: torch.Tensor | None, rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start:stop] for start, stop in pairwise(starts.tolist())] if starts is not None else []


class _RecurrentStep:
    """A Gated DeltaNet layer in one step. It has two kinds of state, and each holds the symbol of its last token."""

    def __init__(self, layer: Any, tokens: np.ndarray, positions: np.ndarray) -> None:
        windows, states = layer.kv_cache[:2]
        self._windows = _Cells(windows.transpose(1, 2) if is_conv_state_dim_first() else windows)
        self._states = _Cells(states[:, 0, 0])
        self._tokens, self._positions = tokens, positions
        self.output = np.zeros(len(tokens), np.uint64)

    def _run(self, rows: np.ndarray, state: np.uint64, window: np.uint64) -> np.ndarray:
        before = state if state == window else ~state  # no text has that symbol
        self.output[rows] = symbols = _symbols(before, self._tokens[rows], self._positions[rows])
        return symbols

    def verify(self, rows: np.ndarray, blocks: np.ndarray, accepted: int) -> None:
        """Go on from the last accepted token, and keep the state after each new one, since any may be rejected."""
        state, window = self._states[blocks[accepted - 1]], self._windows[blocks[0], _NEWEST + accepted - 1]
        symbols = self._run(rows, state, window)
        self._states[blocks[: len(rows)]] = symbols
        self._windows[blocks[0], _NEWEST : _NEWEST + len(rows)] = symbols

    def advance(self, rows: np.ndarray, block: int, has_state: bool, has_window: bool) -> None:
        state = self._states[block] if has_state else EMPTY
        self._run(rows, state, self._windows[block, _NEWEST] if has_window else EMPTY)
        self.keep(rows[-1], block)

    def keep(self, row: int, block: int) -> None:
        self._states[[block]] = self._windows[[block], _NEWEST] = self.output[[row]]


def recur(layer: Any, metadata: Any, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the symbol of each token, as it follows from the recurrent state that vLLM has named for its request."""
    net = _RecurrentStep(layer, tokens, positions)
    speculative = plain = np.arange(len(tokens))
    if metadata.num_spec_decodes and (metadata.num_prefills or metadata.num_decodes):
        speculative, plain = metadata.spec_token_indx.numpy(), metadata.non_spec_token_indx.numpy()
    verified = _rows_of_requests(metadata.spec_query_start_loc, speculative)[: metadata.num_spec_decodes]
    for index, rows in enumerate(verified):
        net.verify(rows, metadata.spec_state_indices_tensor[index].numpy(), int(metadata.num_accepted_tokens[index]))

    others = _rows_of_requests(metadata.non_spec_query_start_loc, plain)
    has_window = has_state = [True] * len(others)
    if metadata.num_prefills:
        has_window = metadata.has_initial_state.tolist()
        of_prefills = getattr(metadata, "prefill_has_initial_state", metadata.has_initial_state)
        has_state = [*has_state, *of_prefills.tolist()][-len(others) :]
    checkpoint = getattr(metadata, "checkpoint", None)  # a state from within a chunk, for the prefix cache
    for index, rows in enumerate(others):
        if len(rows):
            net.advance(rows, int(metadata.non_spec_state_indices_tensor[index]), has_state[index], has_window[index])
        if checkpoint and (offset := int(checkpoint.checkpoint_offsets[index])):
            net.keep(rows[offset - 1], int(checkpoint.state_indices[index]))
    return net.output
