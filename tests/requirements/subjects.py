"""For each requirement: some of its cases, a subject that passes them, and one that fails them.

A subject is a function that takes a folder and the arguments of a run, and returns the report.
"""

import sys
from dataclasses import dataclass

from tests import faulty_proxy as faults
from tests import llama
from tests.support import ROOT, Ran, vllm_python
from tools.mutant import load_mutants
from tools.planting import Edit, EditedBuild
from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary

MUTANTS = {mutant.name: mutant for mutant in load_mutants()}
TOKEN_SECONDS = 0.02  # about twice what one core takes for the canary


def build(subject, *edits, device="cpu", arch="sm120"):
    def run(folder, *arguments):
        target = ["-m", arch] if device == "cpu" else []
        python = vllm_python("0.35.0") if subject == "vllm" else sys.executable
        return EditedBuild(subject, edits, python).run(f"--tq-device={device}", *arguments, *target)

    return run


def deployed(flags):
    """Return stock vLLM, with a deployment that has these further flags."""

    def run(folder, *arguments):
        command = "vllm serve Qwen/Qwen3-8B --kv-cache-dtype turboquant_4bit_nc --max-model-len 8192 --max-num-seqs 1"
        (folder / "run.sh").write_text(f"{command} {flags}")
        return build("vllm")(folder, f"--tq-deployment={folder}/run.sh", *arguments)

    return run


def mutant(name, device="cpu"):
    return build(MUTANTS[name].subject, *MUTANTS[name].build.edits, device=device, arch=MUTANTS[name].arch)


def on_transformers(fault):
    """Return the reference, with a fault of tests/canaries/state_faults.py in the model that it serves."""

    def run(folder, *arguments):
        plugin = "-p", "tests.canaries.state_faults"
        return Ran(folder, "--tq-subject=reference", *plugin, *arguments, STATE_FAULT=fault, cwd=ROOT).report

    return run


def recipe(flags, wrapper=""):
    """Return a llama-server that the suite starts. `wrapper` has flags that it is given behind the suite's back."""

    def run(folder, *arguments):
        (folder / "llama-server").write_text(f'#!/bin/sh\nexec {llama.llama_server()} "$@" {wrapper}\n')
        (folder / "llama-server").chmod(0o755)
        (folder / "run.sh").write_text(f"./llama-server -m dense-canary -t 1 {llama.QUANTIZED} {flags}")
        return Ran(folder, "--tq-recipe=run.sh", "suites/e2e", *arguments).report

    return run


def served(change=faults.unchanged, *, trained=False, flags="-c 400", control=None, **planted):
    """Return a running llama-server behind a proxy. Its control is itself: with the fault too, or "right"."""

    def run(folder, *arguments):
        model = llama.trained_model() if trained else cached_canary(CANARIES["dense"], gguf=True) / GGUF
        with (
            llama.running(model, f"{llama.QUANTIZED} {flags}", folder) as url,
            faults.proxy(url, change, **planted) as faulty,
        ):
            controls = {None: [], "right": [f"--tq-control={url}"], "faulty": [f"--tq-control={faulty}"]}
            options = [f"--tq-server={faulty}", "--tq-may-crash", *controls[control]]
            return Ran(folder, *options, "suites/e2e", *arguments).report

    return run


def slowed(factor, **options):
    return served(faults.paced(lambda request: TOKEN_SECONDS * factor(request)), flags="-c 240", **options)


@dataclass(frozen=True)
class Pair:
    cases: str  # a `-k` expression
    passes: object
    fails: object
    needs_gpu: bool = False


REFERENCE, STOCK, TRAINED = build("reference"), build("vllm"), served(trained=True)
CANARY = recipe(f"-c 400 -np 2 {llama.NGRAM}")
WRONG_TOKEN = faults.replacing(lambda step: step == 2, " t2000")
REFUSES_HYBRIDS = Edit(
    "v1/attention/backends/turboquant_attn.py",
    "        self._init_reorder_batch_threshold(1, supports_spec_as_decode=False)\n",
    '        if vllm_config.model_config.is_hybrid:\n            raise NotImplementedError("no hybrids")\n',
)
INNER_POSITIONS_SEE_LITTLE = Edit("oracle.py", "(age < 0) |", "(age < 0) | ((age > 100) & (age[..., -1:] < 0)) |")
SKIPS_ONLY_BY_INDEX = Edit(
    "engine/arg_utils.py",
    "set(cache_config.kv_cache_dtype_skip_layers) | set(boundary)",
    "set(filter(str.isdigit, cache_config.kv_cache_dtype_skip_layers)) | set(boundary)",
)
LETS_GEMMA_CHOOSE = Edit(
    "model_executor/models/config.py", "        if len(set(head_dims.values())) <= 1:\n", "        if head_dims:\n"
)

PAIRS = {
    "KER-1": Pair("slot_size", REFERENCE, mutant("vllm-kernels/norm-priced-as-float32")),
    "KER-2": Pair("lloyd_max", REFERENCE, mutant("reference/levels-with-two-digits")),
    "KER-3": Pair("orthonormal", REFERENCE, mutant("reference/rotation-scaled-for-head-128")),
    "KER-4": Pair("stored_fields", REFERENCE, mutant("reference/top-threshold-left-out")),
    "KER-5": Pair("distortion_of", REFERENCE, mutant("reference/value-codes-truncated")),
    "KER-6": Pair("inner_product", REFERENCE, mutant("reference/fp8-truncated")),
    "KER-7": Pair("fills_its_block_table", REFERENCE, mutant("reference/one-page-too-many")),
    "KER-8": Pair("padding_tokens", REFERENCE, mutant("reference/padding-tokens-stored")),
    "KER-9": Pair("kernels and beyond_4_gib", REFERENCE, mutant("reference/decode-offset-in-32-bits")),
    "KER-10": Pair("gaps_between", REFERENCE, mutant("reference/store-assumes-dense-pages")),
    "KER-11": Pair("unusual_vectors", REFERENCE, mutant("reference/norm-epsilon-too-large")),
    "KER-12": Pair("beyond_float16", REFERENCE, STOCK),
    "KER-13": Pair("kernels and unusual_head_size", REFERENCE, STOCK),
    "KER-14": Pair("scoring_option", REFERENCE, STOCK),
    "KER-15": Pair("compile_and_fit and k8v4 and 128", REFERENCE, mutant("reference/hardware-fp8-cast")),
    "KER-16": Pair(
        "bandwidth and 4bit_nc",
        passes=build("reference", device="cuda:0"),
        fails=mutant("reference/rotation-on-the-host", device="cuda:0"),
        needs_gpu=True,
    ),
    "KER-17": Pair("kernels and common_offset", REFERENCE, mutant("vllm-precision/log-sums-in-bfloat16")),
    "ENG-1": Pair("hybrid_model and k8v4", REFERENCE, build("vllm", REFUSES_HYBRIDS)),
    "ENG-2": Pair("first_chunk_to_decode", REFERENCE, mutant("vllm-engine/two-tokens-taken-for-decode")),
    "ENG-3": Pair("capture_reads and ngram", REFERENCE, mutant("vllm-engine/host-offsets-not-passed")),
    "ENG-4": Pair("replayed_verify and ngram", REFERENCE, STOCK),
    "ENG-5": Pair("change_nothing", REFERENCE, STOCK),
    "ENG-6": Pair("test_batch and 24+0", REFERENCE, STOCK),
    "ENG-7": Pair("longest_context and false", REFERENCE, STOCK),
    "ENG-8": Pair("replay_follows and none", REFERENCE, mutant("vllm-engine/lengths-copied")),
    "ENG-9": Pair("workspace_stays", STOCK, mutant("vllm-engine/nothing-reserved")),
    "ENG-10": Pair("grows_with_the_context", STOCK, mutant("vllm-engine/context-copied-in-float64")),
    "ENG-11": Pair("any_schedule", REFERENCE, STOCK),
    "ENG-12": Pair("head_size_on_each_path and 512", REFERENCE, STOCK),
    "ENG-13": Pair("planned_and and 8b and k8v4", STOCK, mutant("vllm-engine/one-boundary-layer")),
    "ENG-14": Pair("left_unquantized and 8b", STOCK, mutant("vllm-engine/one-boundary-layer")),
    "ENG-15": Pair("whole_verify_steps and 8b", STOCK, mutant("vllm-engine/graph-size-rounded-to-eight")),
    "ENG-16": Pair("batch_budget and k8v4", STOCK, mutant("vllm-engine/scheduler-waits-for-a-whole-block")),
    "ENG-17": Pair(
        "sliding_and and k8v4", build("vllm", LETS_GEMMA_CHOOSE), mutant("vllm-engine/wide-heads-silently-unquantized")
    ),
    "ENG-18": Pair("hybrids_block", REFERENCE, mutant("vllm-engine/dequant-block-size-capped")),
    "ENG-19": Pair("two_layers and split", REFERENCE, mutant("vllm-blind/mixed-batch-offsets-rebased-in-place")),
    "ENG-20": Pair("memory_that_is_left", REFERENCE, STOCK),
    "ENG-21": Pair("cache_flag and skip_layers", build("vllm", SKIPS_ONLY_BY_INDEX), STOCK),
    "ENG-22": Pair("each_layer_keeps", STOCK, mutant("vllm-engine/each-layer-keeps-its-scratch")),
    "ENG-23": Pair("fills_the_context and qwen3-8b", STOCK, mutant("vllm-reverted/null-block-counted-as-usable")),
    "ENG-24": Pair(
        "prefill_and_verify_speed and 4bit_nc",
        passes=build("vllm", device="cuda:0"),
        fails=mutant("vllm-slow/long-prefill-three-times", device="cuda:0"),
        needs_gpu=True,
    ),
    "ENG-25": Pair("offset_on_each", REFERENCE, mutant("vllm-precision/decode-scratch-in-the-models-dtype")),
    "ENG-26": Pair("own_flags_and_sizes", deployed(""), deployed("--kv-cache-memory-bytes 200000000")),
    "E2E-1": Pair("control_copies", CANARY, recipe("-c 400", "--rope-freq-base 10")),
    "E2E-2": Pair("test_copies and 200", CANARY, served(WRONG_TOKEN)),
    "E2E-3": Pair("accepted_and_rejected", CANARY, recipe(f"-c 150 {llama.NGRAM}", "--spec-ngram-simple-size-n 64")),
    "E2E-4": Pair("decode_speed and shallow and 1]", recipe("-c 240"), slowed(lambda request: 4, control="right")),
    "E2E-5": Pair("is_active", CANARY, recipe("-c 400", wrapper="-ctk f16 -ctv f16")),
    "E2E-6": Pair("first_and_last", CANARY, served(WRONG_TOKEN)),
    "E2E-7": Pair("stale_slots", CANARY, served(change_request=faults.keeping_a_stale_token())),
    "E2E-8": Pair("side_by_side", CANARY, served(faults.wrong_beside_another())),
    "E2E-9": Pair("prefix_cache", CANARY, served(change_request=faults.spoiling_cached_prompts())),
    "E2E-10": Pair("too_long", CANARY, served(change_request=faults.cut_long_prompts)),
    "E2E-11": Pair("scores_are", CANARY, served(faults.scale_logprobs, control="right")),
    "E2E-12": Pair("is_steady", slowed(lambda request: 1), slowed(lambda request: 1 + request / 50)),
    "E2E-13": Pair(
        "copies_sentences", TRAINED, served(faults.replacing(lambda step: step == 4, " green"), trained=True)
    ),
    "E2E-14": Pair("does_not_loop", TRAINED, served(faults.replacing(bool, " the"), trained=True)),
    "E2E-15": Pair("streamed_answer", TRAINED, served(faults.drop_third_delta, trained=True)),
    "E2E-16": Pair("tool_call and true", TRAINED, served(faults.drop_arguments, trained=True)),
    "E2E-17": Pair("json_schema and false", TRAINED, served(faults.double_the_brace, trained=True)),
    "E2E-18": Pair("memory_hold", recipe("-c 120"), served(WRONG_TOKEN)),
    "E2E-19": Pair("asked_for", CANARY, recipe("-c 100", wrapper="-ctk q8_0")),
    "E2E-20": Pair(
        "every_repeat", CANARY, served(flags=f"-c 256 {llama.NGRAM}", change_event=faults.forget_drafts_on_a_cache_hit)
    ),
    "E2E-21": Pair("from_the_host", CANARY, served(change_request=faults.spoiling_cached_prompts())),
    "E2E-22": Pair("state_through", REFERENCE, on_transformers("forget_the_recurrent_state")),
    "E2E-23": Pair("inside_a_prompt", REFERENCE, build("reference", INNER_POSITIONS_SEE_LITTLE)),
    "E2E-24": Pair("frequencies", CANARY, served(change_request=faults.ignore_top_p)),
    "E2E-25": Pair("answers_under_traffic and mtp and stream", STOCK, mutant("vllm-load/token-lost-at-preemption")),
    "E2E-26": Pair("under_traffic and mtp and grammar", STOCK, mutant("vllm-load/token-escapes-its-grammar")),
    "E2E-27": Pair("under_traffic and mtp and salt", STOCK, mutant("vllm-load/salt-ignored")),
    "E2E-28": Pair("agents_under and mtp and streams", STOCK, mutant("vllm-agents/streamed-call-finishes-as-text")),
}


def outcomes_of(subject, requirement, folder):
    report = subject(folder, "-m", "slow or not slow", "-k", PAIRS[requirement].cases)
    return {result["outcome"] for result in report["results"] if result["requirement"] == requirement}, report
