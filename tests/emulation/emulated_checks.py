"""Tests of the stand-ins for a GPU. They patch Triton for good, so test_emulation.py runs them in their own process."""

import pytest
import torch

from tqconf.outcomes.blame import subject_code
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.spec.target import Target
from tqconf.subjects import load_subject

load_subject(Target("reference", 120, None))

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from tqconf.emulation import interpreter, numerics  # noqa: E402
from tqconf.emulation.graph import SimulatedGraph  # noqa: E402
from tqconf.emulation.operations import memory_use  # noqa: E402
from tqconf.emulation.rehearsal import skipping_arithmetic  # noqa: E402


@triton.jit
def through(x, out, shift, TYPE: tl.constexpr, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N) + shift).to(TYPE).to(tl.float32))


def cast(x, dtype, shift=0):
    out = torch.empty_like(x)
    through[(1,)](x, out, shift, dtype, len(x))
    return out


@pytest.mark.parametrize(("ours", "torchs"), [(tl.bfloat16, torch.bfloat16), (tl.float8e4nv, torch.float8_e4m3fn)])
def test_casts_round_to_nearest_and_carry(ours, torchs):
    x = torch.linspace(-4, 4, 4096)

    assert torch.equal(cast(x, ours), x.to(torchs).float())


def test_8_bit_floats_saturate():
    x = torch.tensor([1e4, -500, 1.7, 0.5])

    assert cast(x, tl.float8e4nv).tolist() == [448, -448, 1.75, 0.5]
    assert cast(x, tl.float8e4b15).tolist() == [1.75, -1.75, 1.75, 0.5]


@triton.jit
def product(x, out, wide: tl.int64, plain):
    tl.store(out, tl.load(x) * wide)
    tl.store(out + 1, tl.load(x) * plain)


def test_only_an_argument_declared_int64_is_that_wide():
    out = torch.zeros(2, dtype=torch.int64)

    product[(1,)](torch.tensor([2**16], dtype=torch.int32), out, 2**16, plain=2**16)

    assert out.tolist() == [2**32, 0]


@triton.jit
def products(x, y, out):
    a, b = tl.load(x + tl.program_id(0)), tl.load(y + tl.program_id(0))
    tl.store(out + tl.program_id(0), a * a + a * b * 2 + a * b * 2.5)


def test_a_recorded_operation_is_replayed_with_its_own_arguments():
    x, y, out = torch.tensor([2, 3]), torch.tensor([5, 7]), torch.zeros(2)

    products[(2,)](x, y, out)

    assert out.tolist() == [49, 103.5]


@triton.jit
def least_along_no_axis(x):
    tl.store(x, tl.min(tl.load(x + tl.arange(0, 4)), axis=1))


def test_kernel_that_would_not_compile_is_the_subjects_fault():
    with pytest.raises(Violation, match="axis 1 out of bounds"), subject_code():
        least_along_no_axis[(1,)](torch.zeros(4))


def test_stray_read_is_a_violation():
    with pytest.raises(Exception, match="reads memory outside"):
        cast(torch.zeros(4), tl.float32, shift=1)


def test_self_check_notices_a_wrong_interpreter(monkeypatch):
    convert = numerics._convert
    monkeypatch.setattr(numerics, "_convert", lambda data, dtype: convert(data * 0.97, dtype))

    with pytest.raises(HarnessError, match="wrongly"):
        interpreter._self_check()


def test_replay_follows_buffers_and_freezes_host_values():
    x, factor = torch.ones(4), [2]
    graph = SimulatedGraph([x])
    out = graph.capture(lambda: cast(x * factor[0], tl.float32)[1:] + 1)

    x.fill_(5)
    factor[0] = 100
    graph.replay()

    assert out.tolist() == [11, 11, 11]


@pytest.mark.parametrize(
    "read",
    [lambda x: x.tolist(), lambda x: x.cpu(), torch.unique, torch.nonzero, lambda x: int(x[0]), lambda x: x[x > 0]],
)
def test_host_read_under_capture_is_a_violation_only_for_device_data(read):
    on_device, on_host = torch.ones(4), torch.ones(4)

    SimulatedGraph([on_device]).capture(lambda: read(on_host))
    with pytest.raises(Violation, match="during graph capture"):
        SimulatedGraph([on_device]).capture(lambda: read(on_device + 1))


def test_host_read_is_seen_inside_a_custom_operation():
    @torch.library.custom_op("tqconf_tests::reads", mutates_args=())
    def reads(x: torch.Tensor) -> torch.Tensor:
        return x * x.tolist()[0]

    x = torch.ones(4)
    with pytest.raises(Violation, match="tolist"):
        SimulatedGraph([x]).capture(lambda: reads(x))


def test_peak_counts_what_is_alive_at_once():
    given = torch.zeros(1000)

    def work():
        for _ in range(3):
            (given[:100] + 1).double()

    assert memory_use(work).peak == 400 + 800


def test_rehearsal_keeps_shapes_and_integers_but_runs_no_kernel_and_no_large_operation():
    small, large = torch.zeros(4), torch.zeros(1024, 128)

    with skipping_arithmetic():
        through[(1,)](torch.ones(4), small, 0, tl.float32, 4)
        large[1:] = 1
        product = large.half() @ large.T.half()
        total = torch.arange(2**17).sum()
        with pytest.raises(RuntimeError):
            large.copy_(large[:-1])

    assert (small.any(), large.any()) == (False, False)
    assert (product.shape, product.dtype, product.device.type) == ((1024, 1024), torch.float16, "cpu")
    assert total == 2**16 * (2**17 - 1)
    assert cast(torch.ones(4), tl.float32).all()


def test_memory_does_not_depend_on_when_garbage_is_collected():
    def work():
        for _ in range(3):
            cycle = [torch.zeros(100)]
            cycle.append(cycle)
            del cycle

    assert memory_use(work) == (400, 0)
