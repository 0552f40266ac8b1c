"""`vllm serve`."""

import json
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

from reference_kernels.formats import PRESETS, SlotFormat
from tqconf.canaries import CANARIES, Canary, dflash, family_named_in
from tqconf.canaries.files import DRAFTER_FOLDER, cached_canary, canary_meant_by
from tqconf.core.errors import BadInput
from tqconf.core.gpus import GIB, Gpu
from tqconf.core.user_files import parse_json
from tqconf.servers.api import Counters, ServerInfo, Settings
from tqconf.servers.engines.base import Fallback, Recipe, Remark, ServingEngine
from tqconf.servers.process import Command
from tqconf.servers.transport import Transport
from tqconf.spec.architectures import architecture
from tqconf.spec.models import attention_heads, layer_types, model_config, text_config

CACHE, SPECULATION, COMPILATION = "--kv-cache-dtype", "--speculative-config", "--compilation-config"
CONTROL_CONTEXT = 16384  # a real model's unquantized cache is four times the size, so its context is cut
CANARY_CONTEXT = 16384
CANARY_REQUESTS = 4
GENESIS_TOKEN_BUDGET = 4096
GDN_PREFILL = "--gdn-prefill-backend"
HOPPER = 90  # there, every release defaults to a kernel that FlashInfer compiles at first use
_BOUND_TO_MODEL = (
    r"--(quantization.*|.*tokenizer.*|.*revision|load-format|hf-.*|.*chat-template.*|.*generation-config"
    r"|.*tool-.*|reasoning-.*|.*lora.*|.*moe.*|.*expert.*|.*mm-.*|rope-.*|kv-cache-dtype-skip-layers"
    r"|gpu-memory-utilization|kv-cache-memory.*|num-gpu-blocks-override|cpu-offload-gb|served-model-name|device-ids)|-ep"
)
_SPECULATION_FIELDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_BOUND_TO_DRAFT_MODEL = ("model", "quantization", "revision", "code_revision")  # fields of --speculative-config
_USUAL_HEAD_DIMS = (64, 128, 256)
_GRAPHS_BY_LEVEL = {"0": "NONE", "1": "PIECEWISE"}  # of -O, and of cudagraph_mode as a number
_LOWERS_GRAPH_MODE = re.compile(r"(?:[Ss]etting|Overriding) (?:cudagraph_mode ?)?(?:=|to )(PIECEWISE|NONE)\b")
_COST_OF_GRAPH_MODE = {
    "PIECEWISE": "some decode speed, since attention runs outside the graph",
    "NONE": "much decode speed, since nothing is captured",
}
_WITHOUT_OPPOSITE = re.compile(
    r"no-.*|disable-log-stats|aggregate-engine-logging|headless|grpc|.*multi-port-.*|hf-token"
)
# The GPUs of one replica are the product of these. Expert and decode context parallelism share the same ones.
_PARALLEL_SIZES = ("--tensor-parallel-size", "--pipeline-parallel-size", "--prefill-context-parallel-size")
_READ_HERE = [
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
    config_flag = "--config"
    own_variables = r"(VLLM|GENESIS)_.*|TQCONF_BACKEND"
    image = "vllm"
    server_image = "vllm-openai"
    installed_launch = ("vllm", "serve")
    package = "vllm"
    reaches_outside = (
        r"--(.*-cls|.*plugin.*|middleware|logits-processors|trust-remote-code|otlp-.*|kv-(transfer|events)-config"
        r"|profiler-config|log-config-file|ssl-.*|root-path|nnodes|node-rank|master-.*|data-parallel-.*|headless"
        r"|distributed-executor-backend|download-dir)"
    )
    takes_uuids = False  # releases before 0.24.0 call int() on each name
    default_chunk = 2048
    host_bytes = 4 * GIB  # two processes that import vLLM, of which one has a CUDA context and compiles

    def is_named_by(self, launch: Sequence[str]) -> bool:
        pattern = r"(^|[ /])(vllm(\.entrypoints\.cli\.main)? serve|vllm\.[\w.]*\.api_server)$"
        return re.search(pattern, " ".join(launch)) is not None

    def is_installed_build(self, launch: Sequence[str]) -> bool:
        plain = re.fullmatch(r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server", " ".join(launch))
        return bool(plain and find_spec("vllm"))

    def settings(self, recipe: Recipe) -> Settings:
        graph_mode(recipe)  # so that bad JSON is reported as soon as the recipe is read
        flags = recipe.flags
        drafter = _drafter(recipe)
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
            batches=flags.number("--max-num-seqs") != 1,
            caches_prefixes=flags.switch("--enable-prefix-caching") is not False,
        )

    def control(self, recipe: Recipe) -> Recipe:
        control = recipe.without_flags(f"{CACHE}|--kv-cache-dtype-skip-layers")
        if recipe.canary:
            return _with_canary_memory(control, recipe.canary)
        return control.with_flags(f"--max-model-len={min(recipe.settings.context or CONTROL_CONTEXT, CONTROL_CONTEXT)}")

    def without_speculation(self, recipe: Recipe) -> Recipe:
        return recipe.without_flags("|".join([SPECULATION, *_SPECULATION_FIELDS]))

    def on_canary(self, recipe: Recipe) -> Recipe:
        canary = canary_meant_by(recipe.model) or _canary_for(recipe)
        drafter = _drafter(recipe)
        untested = []
        if not _can_draft(canary, recipe):
            recipe = self.without_speculation(recipe)
            untested.append(SPECULATION)
        elif "model" in drafter or _needs_drafter_folder(canary, recipe):
            own = {key: value for key, value in drafter.items() if key not in _BOUND_TO_DRAFT_MODEL}
            recipe = _with_drafter(recipe, {"method": recipe.settings.speculation} | own)
            untested += ["the recipe's own draft model"] if "model" in drafter else []
        if canary.kind == "hybrid" and not recipe.flags.switch("--language-model-only"):
            recipe = recipe.without_flags("--no-language-model-only").with_flags("--language-model-only")
            untested += [] if recipe.canary else ["any vision encoder"]
        recipe = recipe.with_canary(canary, _BOUND_TO_MODEL, *untested)
        recipe = recipe.with_limit("--max-model-len", CANARY_CONTEXT, "tokens of context")
        recipe = recipe.with_limit("--max-num-seqs", CANARY_REQUESTS, "requests at once")
        return _with_canary_memory(recipe, canary)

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
            "skipped-layers": "--kv-cache-dtype-skip-layers" in flags,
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

    def lint(self, recipe: Recipe) -> Iterator[Remark]:
        yield from _lint_flags(recipe)

    def lint_on(self, recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
        needed = recipe.settings.gpus
        if needed > len(gpus):
            yield "problem", f"it needs {needed} {'GPUs' if needed > 1 else 'GPU'}, and this machine shows {len(gpus)}"
        yield from _lint_memory(recipe, gpus[:needed])

    def fallbacks(self, recipe: Recipe) -> list[Fallback]:
        def adding(setting: str, flag: str, gives_up: str) -> Fallback:
            either = f"--(no-)?{flag.removeprefix('--').removeprefix('no-')}"
            return Fallback(setting, flag, gives_up, lambda r: r.without_flags(either).with_flags(*flag.split()))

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

    def replacements(self, recipe: Recipe) -> list[Fallback]:
        other, cost = ("k8v4", "a third of the cache's room") if recipe.settings.cache == "4bit_nc" else ("4bit_nc", "")
        cost = cost or ("some precision of the keys" if recipe.settings.cache == "k8v4" else "some of the cache's room")
        flag = f"{CACHE} turboquant_{other}"
        backend = "vLLM's own attention kernels, for this suite's, which has to be installed where the server runs"
        return [
            Fallback("preset", flag, cost, lambda r: r.with_flags(*flag.split())),
            Fallback("backend", "TQCONF_BACKEND=1", backend, _with_our_backend),
        ]

    def fallback_taken(self, log: str) -> Fallback | None:
        modes = _LOWERS_GRAPH_MODE.findall(log)
        return _lower_graph_mode(modes[-1]) if modes else None

    def on_gpu(self, recipe: Recipe, gpu: Gpu | None) -> Recipe:
        """Leave Gated DeltaNet's prefill kernel to the flags and to vLLM, unless vLLM's choice could not be compiled.

        The canary's heads have 128 elements, as the real models' do, so vLLM chooses the same kernel for both.
        """
        is_hybrid_on_hopper = recipe.canary and recipe.canary.kind == "hybrid" and gpu and gpu.arch == HOPPER
        is_chosen = re.search("gdn.prefill.backend", " ".join(recipe.flags.words))  # also in --additional-config
        if not is_hybrid_on_hopper or is_chosen or recipe.launch or _flashinfer_can_compile():
            return recipe
        return recipe.with_flags(GDN_PREFILL, "triton").with_untested("FlashInfer's Gated DeltaNet prefill")

    def canary_bytes(self, recipe: Recipe) -> int:
        return super().canary_bytes(recipe) + (recipe.flags.number("--kv-cache-memory-bytes") or 0)

    def command(self, recipe: Recipe, host: str, port: int, gpu: Gpu | None) -> Command:
        recipe = recipe.without_flags("--disable-log-stats")  # cases read the counters, and no answer depends on them
        recipe = recipe.without_flags("--device-ids")  # the server sees only the GPUs that it is to use
        folder = cached_canary(recipe.canary) if recipe.canary else None
        if folder and recipe.canary and _needs_drafter_folder(recipe.canary, recipe):
            recipe = _with_drafter(recipe, _drafter(recipe) | {"model": str(folder / DRAFTER_FOLDER)})
        if folder and gpu:  # only the check for free memory reads this
            recipe = recipe.with_flags(f"--gpu-memory-utilization={self.canary_bytes(recipe) / gpu.total_bytes:.3f}")
        # On loopback, the server needs no key.
        variables = {"VLLM_API_KEY": None, "VLLM_NO_USAGE_STATS": os.environ.get("VLLM_NO_USAGE_STATS", "1")}
        if not recipe.launch:  # with this search path, `import vllm` finds there what it finds here
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        launch = recipe.launch or (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
        model = [*([] if launch[-1] == "serve" else ["--model"]), str(folder or recipe.model)]
        words = [*launch, *model, *recipe.flags.words, "--host", host, "--port", str(port)]
        return Command(words, variables, reads=folder)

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
        )


VLLM = Vllm()


def switch_off(name: str) -> str | None:
    """Return the flag that turns a setting off, or None if leaving the setting out does that."""
    return None if _WITHOUT_OPPOSITE.fullmatch(name) else f"--no-{name}"


def _preset(cache_dtype: str | None) -> str | None:
    return None if cache_dtype in (None, "", "auto") else str(cache_dtype).removeprefix("turboquant_")


def _json_flag(recipe: Recipe, name: str) -> dict[str, Any]:
    """Return the fields of a flag that takes JSON. As in vLLM, any dotted spellings replace the whole of it."""
    try:
        whole = parse_json(recipe.flags.value(name) or "{}", f"{recipe.name}: {name}")
    except ValueError as error:
        raise BadInput(f"{recipe.name}: {name} is not valid JSON: {error}") from None
    dotted = [item for item in recipe.flags.items if item[0].startswith(f"{name}.")]
    fields = {item[0].partition(".")[2].replace("-", "_"): item[-1] for item in dotted}
    return fields or ({key.replace("-", "_"): value for key, value in whole.items()} if isinstance(whole, dict) else {})


def _drafter(recipe: Recipe) -> dict[str, Any]:
    """Return the fields of --speculative-config, with those that have flags of their own."""
    own = {field: value for flag, field in _SPECULATION_FIELDS.items() if (value := recipe.flags.value(flag))}
    return _json_flag(recipe, SPECULATION) | own


def _with_drafter(recipe: Recipe, fields: dict[str, Any]) -> Recipe:
    return VLLM.without_speculation(recipe).with_flags(SPECULATION, json.dumps(fields))


def _canary_for(recipe: Recipe) -> Canary:
    """Return the canary of a real model's family, with its heads. A model that is not known gets the hybrid."""
    if recipe.geometry:
        return Canary.like(recipe.geometry)
    return CANARIES[family_named_in(str(recipe.model)) or "hybrid"]


def _can_draft(canary: Canary, recipe: Recipe) -> bool:
    """Tell whether the canary has the recipe's kind of drafter, if the recipe has one."""
    speculation = recipe.settings.speculation
    if speculation == "dflash" and dflash.HEADS % (recipe.flags.number("--tensor-parallel-size") or 1):
        return False
    return speculation in (None, "ngram", *canary.family.drafters)


def _needs_drafter_folder(canary: Canary, recipe: Recipe) -> bool:
    """Tell whether the drafter is a model of its own. The hybrid's MTP head is part of the canary."""
    return (canary.kind, recipe.settings.speculation) in (("hybrid", "dflash"), ("gemma4", "mtp"))


def _optimization_level(recipe: Recipe) -> str:
    spellings = (re.fullmatch(r"(?:-O ?|--optimization-level )(\d)", " ".join(item)) for item in recipe.flags.items)
    return ["2", *(found[1] for found in spellings if found)][-1]


def graph_mode(recipe: Recipe) -> str:
    given = _json_flag(recipe, COMPILATION).get("cudagraph_mode")
    if given is None:
        mode = _GRAPHS_BY_LEVEL.get(_optimization_level(recipe), "FULL_AND_PIECEWISE")
    else:
        mode = (_GRAPHS_BY_LEVEL | {"2": "FULL"}).get(str(given), str(given).upper())
    return "NONE" if recipe.flags.switch("--enforce-eager") else mode


def _flashinfer_can_compile() -> bool:
    """Tell whether the installed build has FlashInfer, and the compiler and build tool that FlashInfer looks for."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    compilers = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return bool(find_spec("flashinfer") and any(map(shutil.which, compilers)) and shutil.which("ninja"))


def _lower_graph_mode(mode: str) -> Fallback:
    return Fallback("graphs", f"-cc.cudagraph_mode={mode}", _COST_OF_GRAPH_MODE[mode], partial(_with_graph_mode, mode))


def _with_graph_mode(mode: str, recipe: Recipe) -> Recipe:
    is_dotted = any(name.startswith(f"{COMPILATION}.") for name in recipe.flags.names)
    if (whole := recipe.flags.value(COMPILATION)) and not is_dotted:
        return recipe.with_flags(COMPILATION, json.dumps(json.loads(whole) | {"cudagraph_mode": mode}))
    return recipe.with_flags(f"{COMPILATION}.cudagraph_mode={mode}")


def _with_our_backend(recipe: Recipe) -> Recipe:
    return replace(recipe, environment=tuple((dict(recipe.environment) | {"TQCONF_BACKEND": "1"}).items()))


def _with_canary_memory(recipe: Recipe, canary: Canary) -> Recipe:
    """Size the cache for a few requests and no more, so that servers share a GPU and poison can fill the cache."""
    float_layers = {"hybrid": 1, "dense": 4.5} if recipe.settings.cache else {"hybrid": 4, "dense": 6}
    token_bytes = (
        float_layers.get(canary.kind, 2 * len(canary.family.head_dims)) * 4 * canary.kv_heads * canary.head_dim
    )
    if recipe.settings.speculation == "dflash":
        token_bytes += dflash.CACHE_BYTES_PER_TOKEN
    tokens = 2 * (recipe.settings.context or CANARY_CONTEXT) + 2**16  # a hybrid's states and large blocks take the rest
    return recipe.with_flags(f"--kv-cache-memory-bytes={int(tokens * token_bytes)}")


def _metrics(transport: Transport) -> list[Sample]:
    with suppress(ValueError):
        if response := transport.optional("/metrics"):
            return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    return []


def _block_tokens(recipe: Recipe) -> int | None:
    """Estimate the block size of a Gated DeltaNet hybrid, whose block holds as many bytes as one recurrent state."""
    text = text_config(model_config(recipe.geometry)) if recipe.geometry else {}
    if "linear_num_value_heads" not in text or recipe.settings.cache not in PRESETS:
        return None
    state_bytes = text["linear_num_value_heads"] * text["linear_key_head_dim"] * text["linear_value_head_dim"]
    state_bytes *= 4 if text.get("mamba_ssm_dtype") == "float32" else 2
    token_bytes = text["num_key_value_heads"] * SlotFormat.of(recipe.settings.cache, text["head_dim"]).size
    return int(1.03 * state_bytes / token_bytes)


def _lint_flags(recipe: Recipe) -> Iterator[Remark]:
    flags, settings = recipe.flags, recipe.settings
    if settings.cache and flags.value(CACHE) not in [f"turboquant_{preset}" for preset in PRESETS]:
        yield "problem", f"{flags.value(CACHE)} is no preset: choose turboquant_{', turboquant_'.join(PRESETS)}"
    if (block := _block_tokens(recipe)) and settings.chunk < block and "--enable-prefix-caching" in flags:
        sizes = f"a block has about {block} tokens, and --max-num-batched-tokens is {settings.chunk}"
        yield "problem", f"{sizes}: many builds refuse that"
    drafts_asynchronously = settings.speculation and flags.switch("--async-scheduling") is not False
    if drafts_asynchronously and not graph_mode(recipe).startswith("FULL"):
        yield "warning", "turning full graphs off does not cure speculation unless --no-async-scheduling is set too"
    if recipe.geometry and attention_heads(recipe.geometry).query % (flags.number("--tensor-parallel-size") or 1):
        yield "problem", "--tensor-parallel-size does not divide the model's heads"
    if "xxhash" in (flags.value("--prefix-caching-hash-algo") or "") and not recipe.launch and not find_spec("xxhash"):
        yield "problem", "--prefix-caching-hash-algo needs a package that is not installed: pip install xxhash"
    genesis = [name for name, _ in recipe.environment if name.startswith("GENESIS_")]
    if "GENESIS_ENABLE_P5B_KV" in genesis:
        yield "warning", "Genesis v7.51 reads GENESIS_ENABLE_P5B, not GENESIS_ENABLE_P5B_KV"
    if "GENESIS_ENABLE_P65_TURBOQUANT_SPEC_CG_DOWNGRADE" in genesis and drafts_asynchronously:
        yield "warning", "Genesis P65 does not cure speculation unless --no-async-scheduling is set too"
    if genesis and settings.chunk > GENESIS_TOKEN_BUDGET and "GENESIS_PREALLOC_TOKEN_BUDGET" not in genesis:
        yield "warning", f"Genesis may size its buffers too small: set GENESIS_PREALLOC_TOKEN_BUDGET={settings.chunk}"


def _lint_memory(recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
    share = recipe.flags.value("--gpu-memory-utilization") or "0.9"
    if not share.replace(".", "", 1).isdigit() or not 0 < float(share) <= 1:
        yield "problem", f"--gpu-memory-utilization is a share between 0 and 1, not {share}"
        return
    for gpu in gpus:
        spare = gpu.free_bytes - float(share) * gpu.total_bytes
        if not recipe.canary and spare < 0:
            yield "problem", f"it takes {share} of {gpu.name}, of which only {gpu.free_bytes / GIB:.1f} GiB are free"
        elif not recipe.canary and gpu.unified and spare < 8 * GIB:
            yield "warning", f"it leaves the host {spare / GIB:.1f} GiB, and a machine with unified memory can freeze"
        if recipe.settings.cache == "k8v4" and not architecture(gpu.arch).native_fp8:
            yield "warning", f"on {gpu.name}, vLLM clips the keys of k8v4: tqconf repro ampere-key-clip"
