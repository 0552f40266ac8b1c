"""`vllm serve`."""

import math
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from reference_kernels.formats import PRESETS
from tqconf.canaries import ballast, dflash2
from tqconf.canaries.chat import ChatFormat
from tqconf.canaries.files import cached_canary
from tqconf.machine.gpus import GIB, Gpu
from tqconf.servers.api import Counters, Load, ServerInfo, Settings
from tqconf.servers.engines.base import Recipe, Remark, ServingEngine, Workaround, change_of_cache
from tqconf.servers.engines.vllm_canary import drafter_folder, served_on_canary, with_canary_memory, without_a_gpu
from tqconf.servers.engines.vllm_flags import (
    CACHE,
    COMPILATION,
    SKIP_LAYERS,
    SPECULATION,
    drafter_fields,
    graph_mode,
    with_drafter,
    with_graph_mode,
    without_drafter,
)
from tqconf.servers.engines.vllm_lint import lint_flags, lint_memory
from tqconf.servers.engines.vllm_parsers import chat_format_of
from tqconf.servers.process import Command
from tqconf.servers.transport import Transport
from tqconf.spec.cache_types import vllm_cache_dtype, vllm_cache_type
from tqconf.spec.models import attention_heads, layer_types

CONTROL_CONTEXT = 16384  # a real model's unquantized cache is four times the size, so its context is cut
_VLLM = "vllm.entrypoints.cli.main"
SYMBOLIC_SERVER = "tqconf.subjects.vllm.symbolic"
SMALL_CACHE_WORKER = "tqconf.subjects.vllm.small_cache_worker.SmallCacheWorker"
_USAGE_DETAILS = "--enable-prompt-tokens-details"
TEXT_ONLY = "--language-model-only"
GDN_PREFILL = "--gdn-prefill-backend"
HOPPER = 90  # there, every release defaults to a kernel that FlashInfer compiles at first use
_FLASH_ATTENTION_4_NEEDS = ("cutlass", "quack")  # vLLM chooses it without looking for them
_LONG_PREFILL_BYTES = 3 * 2**30  # with ballast, a prompt of 100K takes 2.6 GiB beyond the estimate if it is quantized
_FIELDS_OF_EVERY_RELEASE = (  # for a server that does not publish its schema
    *("stream", "n", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "stop_token_ids", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "logprobs", "cache_salt"),
)
_USUAL_HEAD_DIMS = (64, 128, 256)
_LOWERS_GRAPH_MODE = re.compile(r"(?:[Ss]etting|Overriding) (?:cudagraph_mode ?)?(?:=|to )(PIECEWISE|NONE)\b")
_LACKS_DFLASH2 = re.compile(rf"'\w*{dflash2.ARCHITECTURE}'\] are not supported")
_COST_OF_GRAPH_MODE = {
    "PIECEWISE": "some decode speed, since attention runs outside the graph",
    "NONE": "much decode speed, since nothing is captured",
}
# The GPUs of one replica are the product of these. Expert and decode context parallelism share the same ones.
_PARALLEL_SIZES = ("--tensor-parallel-size", "--pipeline-parallel-size", "--prefill-context-parallel-size")
_UNEXERCISED = re.compile(
    r"--((pipeline|data|decode-context|prefill-context)-parallel-size|kv-offloading-size|ubatch-size|enable-dbo"
    r"|enable-lora|kv-sharing-fast-prefill|use-replayssm|mm-encoder-only|diffusion-config)"
)
_USUAL_VALUES = {
    "--distributed-executor-backend": ("mp", "uni"),
    "--load-format": (
        "auto",
        "hf",
        "safetensors",
        "fastsafetensors",
        "instanttensor",
        "runai_streamer",
        "mistral",
        "pt",
    ),
    "--model-impl": ("auto", "vllm"),
    "--runner": ("auto", "generate"),
    "--convert": ("auto", "none"),
}
_READ_HERE = [
    *("--data-parallel-size", "--decode-context-parallel-size", "--kv-offloading-size", "--worker-cls"),
    *("--worker-extension-cls", "--scheduler-cls", "--kv-transfer-config", "--logits-processors", "--hf-config-path"),
    *(SPECULATION, COMPILATION, GDN_PREFILL, *_PARALLEL_SIZES, "--optimization-level"),
    *("--max-model-len", "--max-num-seqs", "--max-num-batched-tokens", "--enforce-eager", "--no-enforce-eager"),
    *("--async-scheduling", "--no-async-scheduling", "--enable-prefix-caching", "--no-enable-prefix-caching"),
]
# vLLM takes any start of a flag's name that is not ambiguous, as in --tensor-parallel.
_ABBREVIATIONS = {name[:length]: name for name in _READ_HERE for length in range(11, len(name))}


class Vllm(ServingEngine):
    program = r"serve|.*\.api_server"
    owned_by = "vllm"
    aliases: ClassVar = {
        "-cc": COMPILATION,
        "-sc": SPECULATION,
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-pcp": "--prefill-context-parallel-size",
        "-dcp": "--decode-context-parallel-size",
        "-dp": "--data-parallel-size",
        "-dpl": "--data-parallel-size-local",
        "-q": "--quantization",
        **_ABBREVIATIONS,
    }
    cache_flags = (CACHE,)
    mixed_list_flags = (SKIP_LAYERS,)
    config_flag = "--config"
    own_variables = r"(VLLM|GENESIS)_.*|TQCONF_BACKEND"
    image = "vllm"
    server_image = "vllm-openai"
    installed_launch = ("vllm", "serve")
    package = "vllm"
    brings_code = (
        r"--(.*-cls|.*plugin|middleware|logits-processors|model-class-overrides|(kv|ec|weight)-transfer-config|tool-server"
        r"|nnodes|node-rank|headless.*|data-parallel-(?!size).*)"
    )
    reaches_outside = (
        r"--(trust-remote-code|otlp-.*|.*-events-config|profiler-config|log-config-file|ssl-.*|enable-ssl-refresh"
        r"|root-path|master-.*|download-dir|distributed-executor-backend)"
    )
    reads_files = r"--(model|tokenizer|chat-template|hf-config-path|ssl-(keyfile|certfile|ca-certs))"
    changes_the_model = r"--(hf-overrides|rope-.*|lora-modules)"
    takes_uuids = False  # releases before 0.24.0 call int() on each name
    default_chunk = 2048
    default_requests = 256  # on the cards that the suite is for
    host_bytes = 4 * GIB  # two processes that import vLLM, of which one has a CUDA context and compiles
    preempts = True
    eager_drafters = ("ngram",)

    def is_named_by(self, launch: Sequence[str]) -> bool:
        pattern = r"(^|[ /])(vllm(\.entrypoints\.cli\.main)? serve|vllm\.[\w.]*\.api_server)$"
        return re.search(pattern, " ".join(launch)) is not None

    def is_installed_build(self, launch: Sequence[str]) -> bool:
        plain = re.fullmatch(r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server", " ".join(launch))
        return bool(plain and find_spec("vllm"))

    def settings(self, recipe: Recipe) -> Settings:
        graph_mode(recipe)  # so that bad JSON is reported as soon as the recipe is read
        flags = recipe.flags
        drafter = drafter_fields(recipe)
        method = str(drafter.get("method", "draft_model")) if drafter else None
        drafts = str(drafter.get("num_speculative_tokens", 1)) if drafter else "0"
        replicas = flags.number("--data-parallel-size-local") or flags.number("--data-parallel-size") or 1
        return Settings(
            cache=_preset(flags.value(CACHE)),
            speculation="mtp" if method and method.endswith("mtp") else method,
            drafts=int(drafts) if drafts.isdigit() else 1,
            context=flags.number("--max-model-len"),
            chunk=flags.number("--max-num-batched-tokens") or self.default_chunk,
            gpus=replicas * math.prod(flags.number(size) or 1 for size in _PARALLEL_SIZES),
            most_requests=flags.number("--max-num-seqs"),
            offloads=flags.value("--kv-offloading-size") not in (None, "0"),
            policy=None if "--scheduler-cls" in flags else flags.value("--scheduling-policy") or "fcfs",
            caches_prefixes=flags.switch("--enable-prefix-caching") is not False,
        )

    def control(self, recipe: Recipe) -> Recipe:
        control = recipe.without_flags(f"{CACHE}|{SKIP_LAYERS}")
        if recipe.canary:
            return with_canary_memory(control, recipe.canary)
        return control.with_flags(f"--max-model-len={min(recipe.settings.context or CONTROL_CONTEXT, CONTROL_CONTEXT)}")

    def without_speculation(self, recipe: Recipe) -> Recipe:
        return without_drafter(recipe)

    def on_canary(self, recipe: Recipe) -> Recipe:
        return served_on_canary(recipe)

    def conditions(self, recipe: Recipe) -> dict[str, bool]:
        flags = recipe.flags
        met = {
            "speculation": recipe.settings.speculation is not None,
            "graphs": graph_mode(recipe) != "NONE",
            "full-graphs": graph_mode(recipe).startswith("FULL"),
            "async-scheduling": flags.switch("--async-scheduling") is not False,
            "batching": recipe.settings.batches,
            "unchunked-prefill": flags.switch("--enable-chunked-prefill") is False,
            "8-bit-keys": recipe.settings.cache == "k8v4",
            "bfloat16": flags.value("--dtype") not in ("float16", "half"),
            "skipped-layers": SKIP_LAYERS in flags,
        }
        if recipe.geometry:
            met["hybrid"] = "recurrent" in layer_types(recipe.geometry).values()
            met["scoring-options"] = "sliding" in layer_types(recipe.geometry).values()
            met["unusual-head-size"] = attention_heads(recipe.geometry).head_dim not in _USUAL_HEAD_DIMS
        elif recipe.canary:
            met["hybrid"] = recipe.canary.family.is_recurrent
            met["unusual-head-size"] = recipe.canary.head_dim not in _USUAL_HEAD_DIMS
            met["scoring-options"] = recipe.canary.kind == "gemma4"
        return met

    def model_name(self, recipe: Recipe) -> str:
        return recipe.flags.value("--hf-config-path") or str(recipe.model)

    def own_drafter(self, recipe: Recipe) -> str | None:
        model = drafter_fields(recipe).get("model")
        return None if model in (None, "ngram", "[ngram]", recipe.model) else str(model)

    def asks_for_a_gpu(self, recipe: Recipe) -> bool | None:
        return True

    def unexercised_flags(self, recipe: Recipe) -> list[str]:
        def is_on(name: str) -> bool:
            return not (name.endswith("-size") and recipe.flags.value(name) == ("1" if "parallel" in name else "0"))

        found = [name for name in recipe.flags.names if _UNEXERCISED.fullmatch(name) and is_on(name)]
        return found + [name for name, usual in _USUAL_VALUES.items() if recipe.flags.value(name) not in (None, *usual)]

    def lint(self, recipe: Recipe) -> Iterator[Remark]:
        yield from lint_flags(recipe)

    def lint_on(self, recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
        needed = recipe.settings.gpus
        if needed > len(gpus):
            yield "problem", f"it needs {needed} {'GPUs' if needed > 1 else 'GPU'}, and this machine shows {len(gpus)}"
        yield from lint_memory(recipe, gpus[:needed])

    def workarounds(self, recipe: Recipe) -> list[Workaround]:
        def adding(setting: str, flag: str, gives_up: str) -> Workaround:
            either = f"--(no-)?{flag.removeprefix('--').removeprefix('no-')}"
            return Workaround(setting, flag, gives_up, lambda r: r.without_flags(either).with_flags(*flag.split()))

        found = []
        if graph_mode(recipe).startswith("FULL"):
            found.append(replace(_lower_graph_mode("PIECEWISE"), leaves="piecewise graphs"))
        if graph_mode(recipe) != "NONE":
            found.append(
                adding("graphs", "--enforce-eager", "much decode speed, since nothing is compiled or captured")
            )
        if recipe.flags.switch("--async-scheduling") is not False:
            found.append(adding("async scheduling", "--no-async-scheduling", "scheduling a step while another runs"))
        if recipe.settings.caches_prefixes:
            found.append(adding("prefix cache", "--no-enable-prefix-caching", "the reuse of a conversation's past"))
        if recipe.settings.batches:
            found.append(adding("batching", "--max-num-seqs 1", "batching, so that requests wait for each other"))
        if recipe.flags.switch("--enable-chunked-prefill") is False:
            found.append(adding("unchunked prefill", "--enable-chunked-prefill", "computing each prompt in one step"))
        return found

    def replacements(self, recipe: Recipe) -> list[Workaround]:
        other = vllm_cache_type("k8v4" if recipe.settings.cache == "4bit_nc" else "4bit_nc")
        assert other
        backend = "vLLM's own attention kernels, for this suite's, which has to be installed where the server runs"
        ours = Workaround("backend", "TQCONF_BACKEND=1", backend, _with_our_backend)
        return [change_of_cache(recipe, other), *([ours] if recipe.settings.cache in PRESETS else [])]

    def ways_to_make_room(self, recipe: Recipe) -> list[Workaround]:
        def dropping(flag: str, gives_up: str) -> Workaround:
            return Workaround("memory", f"no {flag}", gives_up, lambda r: r.without_flags(flag))

        sizing = ("--kv-cache-memory-bytes", "--num-gpu-blocks-override", "--gpu-memory-utilization")
        found = [dropping(flag, "choosing the cache's size yourself") for flag in sizing if flag in recipe.flags]
        if recipe.flags.switch(TEXT_ONLY) is None:
            found.append(Workaround("images", TEXT_ONLY, "images as input", lambda r: r.with_flags(TEXT_ONLY)))
        return found

    def workaround_taken(self, log: str) -> Workaround | None:
        modes = _LOWERS_GRAPH_MODE.findall(log)
        return _lower_graph_mode(modes[-1]) if modes else None

    def feature_lacked(self, recipe: Recipe, log: str) -> str | None:
        return "the build has no DFlash2" if recipe.canary and _LACKS_DFLASH2.search(log) else None

    def on_gpu(self, recipe: Recipe, gpu: Gpu | None) -> Recipe:
        """Leave the choice of kernels to the flags and to vLLM, unless vLLM's choice could not be compiled.

        A canary's heads are as wide as the real models', so vLLM chooses the same kernels for both.
        """
        if not (recipe.canary and gpu and gpu.arch == HOPPER) or recipe.launch:
            return recipe
        kind, words = recipe.canary.kind, " ".join(recipe.flags.words)  # a choice may be within a flag's JSON
        if kind == "hybrid" and not re.search("gdn.prefill.backend", words) and not _flashinfer_can_compile():
            return recipe.with_flags(GDN_PREFILL, "triton").with_untested("FlashInfer's Gated DeltaNet prefill")
        gets_version_4 = kind == "gemma4" and not recipe.settings.cache and not re.search(r"--attention-|-ac\b", words)
        if gets_version_4 and not all(map(find_spec, _FLASH_ATTENTION_4_NEEDS)):
            return recipe.with_flags("--attention-backend=TRITON_ATTN").with_untested("FlashAttention 4")
        return recipe

    def without_a_gpu(self, recipe: Recipe, arch: int) -> Recipe | None:
        return without_a_gpu(recipe, arch)

    def canary_bytes(self, recipe: Recipe) -> int:
        needed = super().canary_bytes(recipe) + (recipe.flags.number("--kv-cache-memory-bytes") or 0)
        if recipe.canary and recipe.canary.width:
            needed += ballast.weight_bytes(recipe.canary) + (_LONG_PREFILL_BYTES if recipe.settings.cache else 0)
        return needed

    def command(self, recipe: Recipe, host: str, port: int, gpu: Gpu | None) -> Command:
        recipe = recipe.without_flags("--disable-log-stats")  # cases read the counters, and no answer depends on them
        recipe = recipe.without_flags("--device-ids")  # the server sees only the GPUs that it is to use
        folder = cached_canary(recipe.canary) if recipe.canary else None
        if folder and recipe.canary and (drafter := drafter_folder(recipe.canary, recipe)):
            recipe = with_drafter(recipe, drafter_fields(recipe) | {"model": str(folder / drafter)})
        if folder and gpu:  # only the check for free memory reads this
            recipe = recipe.with_flags(f"--gpu-memory-utilization={self.canary_bytes(recipe) / gpu.total_bytes:.3f}")
        if folder and not recipe.launch and recipe.flags.switch(_USAGE_DETAILS) is None:  # for traffic to check
            recipe = recipe.with_flags(_USAGE_DETAILS)
        # On loopback, the server needs no key.
        variables = {"VLLM_API_KEY": None, "VLLM_NO_USAGE_STATS": os.environ.get("VLLM_NO_USAGE_STATS", "1")}
        if recipe.flags.value("--worker-cls") == SMALL_CACHE_WORKER:
            variables["TQCONF_CACHE_BYTES"] = recipe.flags.value("--kv-cache-memory-bytes")
            recipe = recipe.without_flags("--kv-cache-memory-bytes")
        if not recipe.launch:  # with this search path, `import vllm` finds there what it finds here
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        program = [SYMBOLIC_SERVER, str(recipe.emulated_arch)] if recipe.emulated_arch else [_VLLM]
        launch = recipe.launch or (sys.executable, "-m", *program, "serve")
        model = [*([] if launch[-1] == "serve" else ["--model"]), str(folder or recipe.model)]
        words = [*launch, *model, *recipe.flags.words, "--host", host, "--port", str(port)]
        return Command(words, variables, reads=folder)

    def is_owner(self, name: str) -> bool:
        return name in (self.owned_by, "vllm-frontend-rs")  # with VLLM_USE_RUST_FRONTEND

    def request_fields(self, *, cached: bool) -> dict[str, Any]:
        return {"repetition_penalty": 1} | ({} if cached else {"cache_salt": os.urandom(8).hex()})

    def read_info(self, transport: Transport, model: dict[str, Any]) -> ServerInfo | None:
        if not model.get("max_model_len"):
            return None
        cache = next((sample.labels for sample in _metrics(transport) if sample.name == "vllm:cache_config_info"), {})
        sizes = {name: int(value) for name, value in cache.items() if value.isdigit()}
        return ServerInfo(
            model["id"],
            context=model["max_model_len"],
            cache_type=cache.get("cache_dtype"),
            preset=_preset(cache.get("cache_dtype")),
            capacity=sizes.get("kv_cache_size_tokens", sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)),
            blocks=sizes.get("num_gpu_blocks"),
            block_tokens=sizes.get("block_size"),
            version=transport.optional_json("/version").get("version"),
            caches_prefixes=cache.get("enable_prefix_caching") != "False",
        )

    def read_counters(self, transport: Transport) -> Counters | None:
        samples = _metrics(transport)
        if not any(re.fullmatch("vllm:.*_total", sample.name) for sample in samples):
            return None

        def total(name: str) -> int:
            return round(sum(sample.value for sample in samples if sample.name == f"vllm:{name}_total"))

        return Counters(
            drafted=total("spec_decode_num_draft_tokens"),
            accepted=total("spec_decode_num_accepted_tokens"),
            cached=total("prefix_cache_hits"),
            reloaded=total("external_prefix_cache_hits"),
            generated=total("generation_tokens"),
            preemptions=total("num_preemptions"),
            prompted=total("prompt_tokens"),
            looked_up=total("prefix_cache_queries"),
            finished=total("request_success"),
        )

    def read_load(self, transport: Transport) -> Load | None:
        samples = _metrics(transport)
        requests = [
            sample.value for sample in samples if re.fullmatch("vllm:num_requests_(running|waiting)", sample.name)
        ]
        used = [sample.value for sample in samples if sample.name == "vllm:kv_cache_usage_perc"]
        return Load(round(sum(requests)), max(used, default=0)) if requests else None

    def fields_offered(self, transport: Transport) -> set[str]:
        schemas = transport.optional_json("/openapi.json").get("components", {}).get("schemas", {})
        return {*schemas.get("CompletionRequest", {}).get("properties", _FIELDS_OF_EVERY_RELEASE), "more_prompts"}

    def chat_format(self, recipe: Recipe) -> ChatFormat:
        return chat_format_of(recipe.flags)

    def spell_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        spelled = {name: value for name, value in fields.items() if value is not None}
        if allowed := fields["structured_outputs"]:
            places = map("|".join, allowed)
            spelled["structured_outputs"] = {"regex": "".join(f"({place})" for place in places)}
        return spelled


VLLM = Vllm()


def _preset(cache_dtype: str | None) -> str | None:
    if cache_dtype in (None, "", "auto", "float16", "bfloat16"):
        return None
    return next((preset for preset in PRESETS if cache_dtype == vllm_cache_dtype(preset)), cache_dtype)


def _flashinfer_can_compile() -> bool:
    """Tell whether the installed build has FlashInfer, and the compiler and build tool that FlashInfer looks for."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    compilers = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return bool(find_spec("flashinfer") and any(map(shutil.which, compilers)) and shutil.which("ninja"))


def _lower_graph_mode(mode: str) -> Workaround:
    return Workaround("graphs", f"-cc.cudagraph_mode={mode}", _COST_OF_GRAPH_MODE[mode], partial(with_graph_mode, mode))


def _with_our_backend(recipe: Recipe) -> Recipe:
    return replace(recipe, environment=tuple((dict(recipe.environment) | {"TQCONF_BACKEND": "1"}).items()))


def _metrics(transport: Transport) -> list[Sample]:
    with suppress(ValueError):
        if response := transport.optional("/metrics"):
            return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    return []
