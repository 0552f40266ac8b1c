"""The oracle judges everything else, so it is judged against what does not share its code."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize, scaled_dot_product_attention

from reference_kernels import oracle, paper
from reference_kernels.codebook import fp8_levels, lloyd_max, nearest, rotation
from reference_kernels.formats import SlotFormat

MAX_1960 = {  # the positive levels for a unit Gaussian
    3: [0.2451, 0.7560, 1.344, 2.152],
    4: [0.1284, 0.3881, 0.6568, 0.9424, 1.256, 1.618, 2.069, 2.733],
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("bits", MAX_1960)
def test_levels_are_the_published_ones(bits):
    assert lloyd_max(bits).tolist() == pytest.approx([-x for x in MAX_1960[bits][::-1]] + MAX_1960[bits], abs=5e-4)


@pytest.mark.parametrize("size", [64, 80, 96, 256])
def test_rotation_is_its_own_inverse_and_its_own_transpose(size):
    torch.testing.assert_close(rotation(size) @ rotation(size), torch.eye(size, dtype=torch.float64))
    torch.testing.assert_close(rotation(size), rotation(size).T)


def test_fp8_levels_and_rounding_are_torchs():
    every_byte, x = torch.arange(256, dtype=torch.uint8), (normal(4000) * 30).float()

    torch.testing.assert_close(fp8_levels(7), every_byte.view(torch.float8_e4m3fn).double(), equal_nan=True)
    assert torch.equal(fp8_levels(7)[nearest(x.double(), fp8_levels(7))], x.to(torch.float8_e4m3fn).double())


@settings(derandomize=True, max_examples=30, database=None, deadline=None)
@given(bits=st.sampled_from([3, 4, 8]), data=st.binary(min_size=24, max_size=24))
def test_packing_is_one_little_endian_integer(bits, data):
    number = int.from_bytes(data, "little")
    codes = [number >> at & (2**bits - 1) for at in range(0, 8 * len(data), bits)]

    assert bytes(oracle.pack(torch.tensor(codes), bits).tolist()) == data
    assert oracle.unpack(torch.tensor(list(data), dtype=torch.uint8), bits).tolist() == codes


def test_slot_worked_out_by_hand():
    """The example of docs/own-kernels.md."""
    key, value = torch.tensor([2.0, 0, 0, 0, 0, 0, 0, 0]), torch.arange(8.0) - 1

    slot = oracle.encode(key, value, SlotFormat.of("3bit_nc", 8))

    assert bytes(slot.tolist()).hex(" ") == "6d db b6 00 40 88 c6 fa 00 3c 00 bc"


def test_attention_is_torchs():
    queries, keys, values = normal(3, 6, 16), normal(7, 2, 16), normal(7, 2, 16).flip(0)
    slopes, age = 0.5 ** torch.arange(6.0).double(), torch.arange(4, 7)[:, None] - torch.arange(7)
    bias = (-slopes[:, None, None] * age).masked_fill((age < 0) | (age >= 4), -math.inf)

    found = oracle.attention(queries, keys, values, oracle.Scoring(0.3, alibi_slopes=tuple(slopes.tolist()), window=4))

    by_head = [x.transpose(0, 1) for x in (queries, keys, values)]
    expected = scaled_dot_product_attention(*by_head, attn_mask=bias, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(found, expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("bits", "mse", "inner"), [(1, 0.36, 1.57), (2, 0.117, 0.56), (3, 0.03, 0.18), (4, 0.009, 0.047)]
)
def test_papers_quantizers_give_its_table(bits, mse, inner):
    """The table is rounded down by up to 15%: 0.0345 reads 0.03, and pi/2 times that, 0.054, reads 0.047."""
    size, generator = 256, torch.Generator().manual_seed(bits)
    x, y = normalize(normal(4096, size), dim=1), normalize(normal(4097, size)[1:], dim=1)

    biased, unbiased = paper.mse_round_trip(x, bits, generator), paper.inner_product_round_trip(x, bits, generator)

    distortion = float((biased - x).square().sum(1).mean())
    assert 0.95 * mse < distortion < 1.2 * mse
    assert 0.9 * inner < size * float(((unbiased - x) * y).sum(1).square().mean()) < 1.25 * inner
    assert float((biased * x).sum(1).mean()) == pytest.approx(1 - distortion, abs=0.005)
    assert float((unbiased * x).sum(1).mean()) == pytest.approx(1, abs=0.01)
