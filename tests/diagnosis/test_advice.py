"""No fault, hint or workaround is given that the log's own settings rule out."""

import json
import re

import pytest

from tests.diagnosis.logs import RUNNING, shown
from tests.diagnosis.test_diagnose import HEALTHY, LOGS, WHOLE_LINES, WRAPPED, named, of
from tqconf.cli import diagnose as command
from tqconf.spec.catalog import faults, load_fixture

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
PIECEWISE = {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}
ILLEGAL = "CUDA error: an illegal memory access was encountered"


def start(version="0.19.1", **changes):
    arguments = {"model": "example/Qwen3.6-27B", "kv_cache_dtype": "turboquant_4bit_nc", **MTP, **changes}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    return (
        f"INFO 05-06 10:00:00 [a.py:9] version {version}\nINFO 05-06 10:00:00 [a.py:9] non-default args: {arguments}\n"
    )


def raising(fault):
    phrase, *others = fault.log[0]
    return f"Traceback (most recent call last):\n  {fault.log_frame} {others}\nError: {phrase}"


def advice(text):
    fields = command._to_dict(of(text))
    findings = [fields["cause"] or {}, *fields["others"], *fields["if_turboquant"]]
    return json.dumps([finding.get(key) for finding in findings for key in ("summary", "workaround", "link", "case")])


@pytest.mark.parametrize("save", (WHOLE_LINES | WRAPPED).values(), ids=WHOLE_LINES | WRAPPED)
def test_reported_illegal_access_gets_no_hint_at_a_workspace_or_mtp(save):
    text = save((LOGS / "reported" / "extensible-cache.log").read_text())

    assert named(of(text)) == ["illegal-access"]
    assert not re.search("workspace|MTP|45670|prefix-caching", advice(text))
    assert "CUDA_LAUNCH_BLOCKING=1" in shown(text)


@pytest.mark.parametrize(
    ("changes", "ruled_out"),
    [
        ({"enforce_eager": True, **PIECEWISE}, "enforce-eager|PIECEWISE|moved workspace|during capture"),
        (PIECEWISE, "PIECEWISE|moved workspace"),
        ({"optimization_level": 1}, "PIECEWISE|moved workspace"),
        ({"speculative_config": None}, "speculation(?!=)|MTP|[Dd]rafter"),
        ({"speculative_config": {"method": "ngram"}}, "MTP with|MTP head|drafter's"),
        ({"enable_prefix_caching": False}, "prefix.caching"),
        ({"async_scheduling": False}, "[Aa]sync.scheduling"),
        ({"max_num_seqs": 1}, "lower --max-num-seqs"),
        ({"kv_cache_dtype": None}, "moved workspace|TurboQuant has"),
        ({"kv_cache_memory_bytes": 2**30}, "raise --gpu-memory-utilization|lower --gpu-memory-utilization(?! or)"),
        ({"gpu_memory_utilization": 1.0}, "raise --gpu-memory-utilization"),
        ({"language_model_only": True}, "--language-model-only"),
        ({"model": "Qwen/Qwen3-8B"}, "on a hybrid"),
        ({"version": "0.35.0"}, r"0\.[23]\d\.0 (or later|has it)"),
    ],
    ids=str,
)
def test_no_signature_gets_advice_that_a_setting_rules_out(changes, ruled_out):
    errors = [raising(fault) for fault in faults().values() if fault.log and fault.engine == "vllm"]
    errors.append("RuntimeError: cudaErrorStreamCaptureInvalidated")

    assert any(re.search(ruled_out, advice(start() + error)) for error in errors)
    assert [error for error in errors if re.search(ruled_out, advice(start(**changes) + error))] == []


def test_flags_that_were_not_given_get_no_advice():
    errors = [raising(fault) for fault in faults().values() if fault.log and fault.engine == "vllm"]

    assert not re.search("kv-cache-memory-bytes|drop --attention-backend", "".join(advice(start() + e) for e in errors))


def test_settings_are_those_that_the_failed_start_came_to():
    downgrade = "WARNING 05-06 10:00:00 [a.py:9] FULL is not supported; setting cudagraph_mode=PIECEWISE\n"
    only_the_config = HEALTHY.partition("Resolved architecture")[2]

    assert "moved workspace" in advice(HEALTHY + start() + ILLEGAL)
    assert "moved workspace" not in advice(start() + downgrade + ILLEGAL)
    assert "moved workspace" not in advice(only_the_config + ILLEGAL + "\n" + start())


def test_what_the_log_does_not_show_rules_nothing_out():
    cut_short = start(speculative_config=None).replace("}", "")

    assert all(words in advice(cut_short + ILLEGAL) for words in ("moved workspace", "MTP"))


def test_llama_server_gets_no_advice_that_it_has_followed():
    cache = "llama_kv_cache: size = 2.00 MiB, K (q4_0): 1.00 MiB, V ({}): 1.00 MiB\n"
    abort = "ggml/src/ggml-cuda/fattn.cu:339: fatal error"
    unsupported = "sched_reserve: Flash Attention was auto, set to disabled\nV cache quantization requires flash_attn"

    assert "the same type" in advice(RUNNING["llama"] + cache.format("q8_0") + abort)
    assert not re.search("same type|f16 keys", advice(RUNNING["llama"] + cache.format("q4_0") + abort))
    assert "--flash-attn on" not in advice(RUNNING["llama"] + unsupported)


def test_workaround_has_the_figure_from_the_line():
    assert "lower --max-num-seqs to 856," in shown((LOGS / "reported" / "state-blocks.log").read_text())
    assert "tokens to 4128" in shown("AssertionError: block_size (4128) must be <= max_num_batched_tokens (2048).")


def test_each_entry_of_the_table_is_in_use():
    texts = [text for f in faults().values() for text in (f.summary, f.workaround, f.link, f.case or "")]

    for pattern, needs in load_fixture("advice").items():
        assert any(re.search(pattern.strip("^$"), text) for text in texts), pattern
        assert {*needs.get("only_with", []), *needs.get("not_with", [])} <= load_fixture("conditions").keys()
