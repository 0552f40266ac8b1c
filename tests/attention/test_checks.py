"""The verifiers accept rounding and nothing else."""

from dataclasses import replace

import pytest
import torch

from reference_kernels import oracle
from tqconf.attention.checks.output import deviation, expect
from tqconf.attention.checks.slots import assert_stored
from tqconf.attention.inputs import Inputs
from tqconf.attention.offset_inputs import OffsetInputs
from tqconf.outcomes.errors import Violation
from tqconf.spec.attention import Layer


def qkv(layer, seed=0):
    inputs = Inputs(layer, torch.device("cpu"), seed)
    return inputs.queries(4), inputs.vectors(300), inputs.vectors(300)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_kernel_that_rounds_every_operand_is_acceptable(dtype):
    layer = Layer(dtype=dtype)
    for seed in range(20):
        queries, keys, values = qkv(layer, seed)
        keys, values = oracle.decode(oracle.encode(keys, values, layer.format), layer.format)
        weights = oracle.attention_weights(queries, keys.to(dtype), layer.scoring).to(dtype).double()
        output = torch.einsum("qhk,khd->qhd", weights, oracle.per_query_head(values.to(dtype), 4)).to(dtype)

        assert deviation(output, expect(queries, keys, values, layer)).acceptable


@pytest.mark.parametrize("mistake", ["first token lost", "scale 0.5% off", "one row 1% off"])
def test_small_mistake_is_not(mistake):
    layer = Layer()
    queries, keys, values = qkv(layer)
    skip = int(mistake == "first token lost")
    scale = layer.scoring.scale * (1.005 if mistake == "scale 0.5% off" else 1)
    output = oracle.attention(queries, keys[skip:], values[skip:], oracle.Scoring(scale))
    output[0, 1] *= 1.01 if mistake == "one row 1% off" else 1

    assert not deviation(output, expect(queries, keys, values, layer)).acceptable


def truncated(x, bits):
    """Cut float64 numbers toward zero to this many bits, as tensor cores do with TF32 inputs and with their sums."""
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2**bits).trunc() / 2**bits, exponent)


def offset_deviation(layer, seed, operands, log_sums):
    """Decode in three splits as the coarsest correct GPU kernel would, but for the type of its log-sum-exps."""
    inputs = OffsetInputs(layer, torch.device("cpu"), seed, elementwise=layer.format.fp8_keys)
    queries = inputs.queries(1)
    keys, values = oracle.decode(oracle.encode(inputs.keys(37), inputs.vectors(37), layer.format), layer.format)
    products = operands(queries[0].double() * layer.scoring.scale)[:, None] * operands(keys[:, 0])
    scores = torch.zeros(products.shape[:2], dtype=torch.float64)
    for product in products.unbind(-1):
        scores = truncated(scores + product, 24)
    splits = list(zip(scores.split(13, dim=1), operands(values[:, 0]).split(13), strict=True))
    partials = torch.stack([operands(part.softmax(-1)) @ rows for part, rows in splits])
    shares = torch.stack([part.logsumexp(-1).to(log_sums).double() for part, _ in splits]).softmax(0)
    output = (shares[..., None] * partials).sum(0)[None].to(layer.dtype)
    return deviation(output, expect(queries, keys, values, layer, common=inputs.common))


@pytest.mark.parametrize("preset", ["k8v4", "4bit_nc"])
@pytest.mark.parametrize("head_size", [64, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_common_offset_allows_tensor_cores_but_no_log_sum_in_16_bits(preset, head_size, dtype):
    layer = Layer(preset, head_size, query_heads=4, kv_heads=1, dtype=dtype)
    for seed in range(5):
        for operands in (lambda x: x.to(dtype).double(), lambda x: truncated(x, 11)):
            assert offset_deviation(layer, seed, operands, torch.float32).acceptable
            assert not offset_deviation(layer, seed, operands, torch.float16).acceptable
            assert not offset_deviation(layer, seed, operands, torch.bfloat16).acceptable


@pytest.mark.parametrize("field", ["key_codes", "key_norm", "value_codes", "value_step", "value_minimum"])
def test_one_wrong_field_is_found(field):
    fmt, (_, keys, values) = Layer().format, qkv(Layer())
    fields = oracle.quantize(keys, values, fmt)
    assert_stored(oracle.write_fields(fields, fmt), keys, values, fmt)
    wrong = getattr(fields, field).clone()
    wrong[7, 1, 0] = wrong[7, 1, 0] * 1.003 if wrong.is_floating_point() else wrong[7, 1, 0] ^ 2

    with pytest.raises(Violation, match="first at token 7, head 1"):
        assert_stored(oracle.write_fields(replace(fields, **{field: wrong}), fmt), keys, values, fmt)
