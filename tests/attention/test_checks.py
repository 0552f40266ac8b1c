"""The verifiers accept rounding and nothing else."""

from dataclasses import replace

import pytest
import torch

from reference_kernels import oracle
from tqconf.attention.checks.output import deviation, expect
from tqconf.attention.checks.slots import assert_stored
from tqconf.attention.inputs import Inputs
from tqconf.core.errors import Violation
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


@pytest.mark.parametrize("field", ["key_codes", "key_norm", "value_codes", "value_step", "value_minimum"])
def test_one_wrong_field_is_found(field):
    fmt, (_, keys, values) = Layer().format, qkv(Layer())
    fields = oracle.quantize(keys, values, fmt)
    assert_stored(oracle.write_fields(fields, fmt), keys, values, fmt)
    wrong = getattr(fields, field).clone()
    wrong[7, 1, 0] = wrong[7, 1, 0] * 1.003 if wrong.is_floating_point() else wrong[7, 1, 0] ^ 2

    with pytest.raises(Violation, match="first at token 7, head 1"):
        assert_stored(oracle.write_fields(replace(fields, **{field: wrong}), fmt), keys, values, fmt)
