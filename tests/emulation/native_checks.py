"""Kernels as machine code, against PyTorch. This patches Triton for good, so test_emulation.py gives it a process."""

import pytest
import torch

from tqconf.outcomes.errors import HarnessError
from tqconf.spec.target import Target
from tqconf.subjects import prepare_process

prepare_process(Target("reference", 120, None), compile_only=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from tqconf.emulation.native import launching  # noqa: E402

launching.install()
torch.manual_seed(0)


@triton.jit
def scale(x, out, factor, count, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, tl.load(x + at, mask=at < count, other=7) * factor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_float_is_read_and_rounded_as_by_pytorch(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    out = torch.empty_like(x)

    scale[(64,)](x, out, 1.37, len(x) - 1, 1024)

    x[-1] = 7
    torch.testing.assert_close(out, (x.float() * 1.37).to(dtype), rtol=0, atol=0, equal_nan=True)


@triton.jit
def folds(x, best, sums, turned, counts, ROWS: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, N)
    at = rows[:, None] * N + columns[None, :]
    values = tl.load(x + at)
    tl.store(best + rows, tl.argmax(values, 1))
    tl.store(sums + at, tl.cumsum(values, 0, reverse=True))
    tl.store(turned + columns[:, None] * ROWS + rows[None, :], tl.trans(values // 2))
    tl.atomic_add(counts + values + 3, 1, mask=values.to(tl.uint32) < 2)


def test_reductions_scans_and_atomics():
    x = torch.randint(-3, 3, (4, 16), dtype=torch.int32)
    best, sums, turned, counts = (torch.zeros(shape, dtype=torch.int32) for shape in [4, (4, 16), (16, 4), 6])

    folds[(1,)](x, best, sums, turned, counts, 4, 16)

    assert best.tolist() == x.argmax(1).tolist()
    assert sums.tolist() == x.flip(0).cumsum(0).flip(0).tolist()
    assert turned.tolist() == x.div(2, rounding_mode="trunc").T.tolist()
    assert counts.tolist() == [0, 0, 0, (x == 0).sum(), (x == 1).sum(), 0]


@triton.jit
def collatz(number):
    if number < 1:
        return -1
    steps = 0
    while number > 1:
        number = number // 2 if number % 2 == 0 else 3 * number + 1
        steps += 1
    return steps


@triton.jit
def control_flow(addresses, skipped):
    number = tl.program_id(0)
    if number == skipped:
        return
    low, high = 0, 1
    for _ in range(number):
        low, high = high, low + high
    out = tl.load(addresses).to(tl.pointer_type(tl.int32)) + 2 * number
    tl.store(out, low)
    tl.store(out + 1, collatz(number))


def test_loops_early_returns_and_an_address_from_a_table():
    out = torch.zeros(7, 2, dtype=torch.int32)

    control_flow[(7,)](torch.tensor([out.data_ptr()]), 4)

    assert out.T.tolist() == [[0, 1, 1, 2, 0, 5, 8], [-1, 0, 1, 7, 0, 5, 8]]


@triton.jit
def draw(out):
    tl.store(out, tl.randint(0, tl.program_id(0)))


def test_random_numbers_are_those_of_philox():
    out = torch.zeros(1, dtype=torch.int32)

    draw[(1,)](out)

    assert out.item() == 0x6627E8D5  # the published first word for a key and a counter of zeroes


@triton.jit
def square(x):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(x + at, tl.dot(tl.load(x + at), tl.load(x + at)))


def test_what_cannot_be_emulated_does_not_blame_the_build(monkeypatch, tmp_path):
    with pytest.raises(HarnessError, match=r"tt\.dot, which cannot be emulated"):
        square[(1,)](torch.zeros(16, 16))

    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(launching, "CACHE", tmp_path)
    with pytest.raises(HarnessError, match="needs a C compiler"):
        draw[(1,)](torch.zeros(1, dtype=torch.int64))
