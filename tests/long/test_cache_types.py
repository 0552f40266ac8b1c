"""vLLM's other types of cache, as far as a CPU can show them: their rounding on the canaries, and their plans."""

import json
import os

import pytest
import torch

from suites.e2e.test_active import LEAST_VALUE_ERROR, MOST_ERROR_OF_8_BITS, VALUE_ERROR
from tests.support import tqconf, vllm_python
from tqconf.canaries.tasks import copy_task
from tqconf.e2e import reference_server
from tqconf.e2e.built_in import canary_server
from tqconf.e2e.logits import TOP, read_canary
from tqconf.spec.models import published_config

pytestmark = pytest.mark.check
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_int8(x):
    step = x.abs().amax(-1, keepdim=True).clamp_min(1e-9) / 127
    return (x / step).round() * step


def as_int4(x):
    """vLLM rotates each vector first, and then spreads 16 levels from its least element to its greatest."""
    rotation = torch.linalg.qr(torch.randn(x.shape[-1], x.shape[-1], generator=torch.Generator().manual_seed(0))).Q
    x = x @ rotation
    step = (x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)).clamp_min(1e-9) / 15
    return (x / step).round() * step @ rotation.T


def as_nvfp4(x):
    groups = x.unflatten(-1, (-1, 16))
    scale = (groups.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn).float().clamp_min(1e-9)
    nearest = ((groups / scale).abs()[..., None] - FP4).abs().argmin(-1)
    return (FP4[nearest] * groups.sign() * scale).flatten(-2)


ROUNDINGS = {  # and the least and the most error of a value that the cases allow
    "fp8": (lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).float(), 0, MOST_ERROR_OF_8_BITS),
    "fp8_e5m2": (lambda x: x.to(torch.float8_e5m2).float(), 0, MOST_ERROR_OF_8_BITS),
    "int8": (as_int8, 0, MOST_ERROR_OF_8_BITS),
    "int4": (as_int4, LEAST_VALUE_ERROR, 1.5 * VALUE_ERROR[4]),
    "nvfp4": (as_nvfp4, 0, 1.5 * VALUE_ERROR[4]),
}


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_canary_is_right_through_a_correct_cache_of_this_type(monkeypatch, name, kind):
    rounded, least, most = ROUNDINGS[name]
    monkeypatch.setattr(reference_server._QuantizedHistory, "extend", lambda _, layer, k, v: (rounded(k), rounded(v)))
    spec = canary_server(kind, "4bit_nc", 2400)
    server = reference_server.ReferenceServers("cpu").get(spec)
    tasks = [copy_task(600, 4, 0), *(copy_task(11, 24, seed) for seed in range(3))]

    with torch.no_grad():
        replies = [server.generate(task.prompt, len(task.answer), logprobs=TOP) for task in tasks]

    assert [reply.tokens for reply in replies] == [task.answer for task in tasks]
    error = read_canary(spec.canary, replies[1:]).value_error
    print(name, kind, error)
    assert least <= error <= most


FP8_CHECKPOINT = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
AUTO_ROUND |= {"packing_format": "auto_round:auto_gptq"}
W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": W4A16}}


@pytest.mark.parametrize(
    ("checkpoint", "refused"), [(FP8_CHECKPOINT, True), (AUTO_ROUND, False), (COMPRESSED, False)], ids=repr
)
def test_checkpoint_has_its_say_over_the_cache(tmp_path, checkpoint, refused):
    config = published_config("qwen3.6-27b") | {"quantization_config": checkpoint}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--kv-cache-dtype fp8_e5m2 -tp 2 --max-model-len 32768 --max-num-seqs 2 --spec-method mtp --spec-tokens 3"
    (tmp_path / "run.sh").write_text(f"vllm serve {tmp_path} {flags}\n")
    options = ["-m", "sm120", "--tq-device=cpu", f"--tq-deployment={tmp_path}/run.sh", "-k", "own_flags"]

    done = tqconf("run", *options, f"--tq-report={tmp_path}", python=vllm_python("0.35.0"), env=os.environ)

    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert result["outcome"] == ("failed" if refused else "passed"), done.stdout
    assert ("not supported with fp8 checkpoints" in result["message"]) == refused
