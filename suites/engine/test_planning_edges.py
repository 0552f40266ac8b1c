"""Start-up with a checkpoint that names its own cache type, and with a drafter that is wider than its target."""

import json
from operator import methodcaller
from pathlib import Path

from tqconf.outcomes.errors import Inconclusive
from tqconf.outcomes.measurements import assert_at_least, note
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.models import model_config
from tqconf.spec.needs import Need
from tqconf.spec.planning import CachePlan, JsonFlag, PlanRequest
from tqconf.spec.scheduling import DryRequest
from tqconf.subjects.process import SubjectProcess

from .plan_checks import assert_layers, assert_plan
from .run_checks import assert_requests_end

pytestmark = needs(Need.PLANNER)


@requirement("ENG-13")
def test_preset_wins_over_the_checkpoints_cache_type(subject_process: SubjectProcess) -> None:
    """llm-compressor writes an FP8 scheme for the cache into a checkpoint's config."""
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    quantization = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": scheme}
    overrides = JsonFlag(quantization_config=quantization)
    request = PlanRequest("qwen3-8b", "4bit_nc", settings=(("hf_overrides", overrides),))

    plan: CachePlan = subject_process.call(methodcaller("plan_cache", request))

    assert_plan(plan, request)


@requirement("ENG-21")
def test_hybrid_with_a_wider_drafter(subject_process: SubjectProcess, tmp_path: Path, seed: int) -> None:
    """The drafter's page is then the largest, and a recurrent state cannot grow to match it. Padding is not judged."""
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 256}
    eagle = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "draft_vocab_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(model_config("qwen3-8b", 1) | heads | eagle))
    speculation = JsonFlag(method="eagle3", num_speculative_tokens=3, model=str(tmp_path))
    request = PlanRequest("qwen3.6-27b", "4bit_nc", settings=(("speculative_config", speculation),))

    assert_requests_end(subject_process, request, [DryRequest(10_000, 8)], seed)
    plan: CachePlan = subject_process.call(methodcaller("plan_cache", request))

    note("capacity", f"{plan.tokens:.0f} tokens")
    assert_layers(plan, request)
    for layer in [*plan.layers.values(), *plan.drafter_layers]:
        assert_at_least(f"bytes in a {layer.kind} page", layer.page_bytes, layer.content_bytes, "wrong-page")
    if not plan.drafter_layers:
        raise Inconclusive("the drafter was given no cache")
