"""Attention by position and by content, in a head of 128 dimensions that RoPE turns as a whole."""

import numpy as np

HEAD_DIM = 128
HALF = HEAD_DIM // 2

# With this base, RoPE's first 31 pairs tell the position, and the others barely turn, so they can hold content.
THETA = 1e12
TURNING = 31
STILL = np.r_[TURNING + 1 : HALF, HALF + TURNING + 1 : HEAD_DIM]


def query_and_key(distance: int, seed: int) -> np.ndarray:
    """Return two constant unit vectors, which RoPE makes equal where the key is this many tokens before the query."""
    pair = np.arange(HALF)
    size = 0.9**pair * (pair < TURNING)  # fast pairs part neighbours; slow ones rule out distant aliases
    key = size / np.linalg.norm(size) * np.exp(2j * np.pi * np.random.RandomState(seed).random_sample(HALF))
    query = key * np.exp(-1j * distance * THETA ** (-pair / HALF))
    return np.array([np.r_[wave.real, wave.imag] for wave in (query, key)])
