"""vLLM's other types of cache on a GPU: a correct build passes, and a fault in each type's kernel is caught.

These need a Python that has vLLM.
"""

import pytest

from tools.planting import EditedBuild, edits_of
from tqconf.deploy.judging import JUDGING_CASES
from tqconf.spec.patches import Edit

pytestmark = pytest.mark.gpu

STORE = "v1/attention/ops/triton_reshape_and_cache_flash.py"
PLANTED = {
    "fp8": Edit(STORE, "= value_load / tl.load(v_scale)", "= tl.clamp(value_load / tl.load(v_scale), -1, 1)", True),
    "int8_per_token_head": Edit(STORE, "v_q = v_h * (1.0 / v_scale)", "v_q = v_h * (1.0 / k_scale)"),
    "int4_per_token_head": Edit("v1/attention/ops/int4_per_token_head.py", "(vs_bits & 0xF)", "(ks_bits & 0xF)"),
}
MODELS = {"dense": "Qwen/Qwen3-8B", "hybrid": "a/Qwen3.8-27B-W4A16 --spec-method mtp --spec-tokens 3"}


def outcomes(folder, cache, model, *edits, options=()):
    flags = f"--kv-cache-dtype {cache} --max-model-len 16384 --max-num-seqs 8 --attention-backend TRITON_ATTN"
    (folder / "run.sh").write_text(f"vllm serve {MODELS[model]} {flags} --language-model-only\n")
    report = EditedBuild("vllm", (*edits_of(), *edits)).run(
        f"--tq-deployment={folder}/run.sh", *JUDGING_CASES, *options
    )
    for result in report["results"]:
        print(result["id"], result["outcome"], result["fault"], result["message"])
    return {result["outcome"] for result in report["results"]} - {"unsupported"}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cache", PLANTED)
def test_correct_build_passes(tmp_path, cache, model):
    assert outcomes(tmp_path, cache, model) == {"passed"}


@pytest.mark.parametrize("cache", PLANTED)
def test_planted_fault_is_caught(tmp_path, cache):
    assert "failed" in outcomes(tmp_path, cache, "dense", PLANTED[cache], options=["-k", "is_active"])
