"""What can be said against a vLLM recipe without running it."""

from collections.abc import Iterator
from importlib.util import find_spec

from reference_kernels.formats import PRESETS, SlotFormat
from tqconf.machine.gpus import GIB, Gpu
from tqconf.servers.engines.base import Recipe, Remark
from tqconf.servers.engines.vllm_flags import CACHE, graph_mode
from tqconf.spec.architectures import architecture
from tqconf.spec.cache_types import cache_types, vllm_cache_dtype, vllm_cache_type
from tqconf.spec.models import attention_heads, model_config, text_config

GENESIS_TOKEN_BUDGET = 4096
DEFAULT_SHARE = 0.92  # of a GPU's memory, where the cache is not sized from what is free
_FIXES_THE_CACHE_SIZE = ("--kv-cache-memory-bytes", "--num-gpu-blocks-override", "--enable-elastic-ep")


def _block_tokens(recipe: Recipe) -> int | None:
    """Estimate the block size of a Gated DeltaNet hybrid, whose block holds as many bytes as one recurrent state."""
    text = text_config(model_config(recipe.geometry)) if recipe.geometry else {}
    if "linear_num_value_heads" not in text or recipe.settings.cache not in PRESETS:
        return None
    state_bytes = text["linear_num_value_heads"] * text["linear_key_head_dim"] * text["linear_value_head_dim"]
    state_bytes *= 4 if text.get("mamba_ssm_dtype") == "float32" else 2
    token_bytes = text["num_key_value_heads"] * SlotFormat.of(recipe.settings.cache, text["head_dim"]).size
    return int(1.03 * state_bytes / token_bytes)


def lint_flags(recipe: Recipe) -> Iterator[Remark]:
    flags, settings = recipe.flags, recipe.settings
    if settings.cache and not (
        vllm_cache_type(settings.cache) and flags.value(CACHE) == vllm_cache_dtype(settings.cache)
    ):
        usual = ", ".join(vllm_cache_dtype(kind.name) for kind in cache_types("vllm"))
        is_misspelt = settings.cache in PRESETS or "turbo" in settings.cache
        yield "problem" if is_misspelt else "warning", f"{flags.value(CACHE)} is none of the usual cache types: {usual}"
    if (block := _block_tokens(recipe)) and settings.chunk < block and "--enable-prefix-caching" in flags:
        sizes = f"a block has about {block} tokens, and --max-num-batched-tokens is {settings.chunk}"
        yield "warning", f"{sizes}: some builds refuse that, and `tqconf check` tells whether yours does"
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


def _lint_share(recipe: Recipe, share: float | None, gpu: Gpu) -> Iterator[Remark]:
    """By default vLLM sizes its cache from the free memory, and the share is only a cap. Otherwise it must be free."""
    flags = recipe.flags
    is_cap = flags.switch("--enable-extensible-kv-cache") is not False
    is_cap &= not any(flag in flags for flag in _FIXES_THE_CACHE_SIZE)
    spare = gpu.free_bytes - (share or DEFAULT_SHARE) * gpu.total_bytes
    too_much = (
        f"it takes {share or DEFAULT_SHARE:g} of {gpu.name}, of which only {gpu.free_bytes / GIB:.1f} GiB are free"
    )
    if spare < 0 and not is_cap:
        yield "problem", too_much
    elif gpu.unified and is_cap and share is None:
        yield "warning", "without --gpu-memory-utilization it may take all unified memory, and the machine can freeze"
    elif gpu.unified and spare < 8 * GIB:
        left = max(spare, 0) / GIB
        yield "warning", f"it leaves the host {left:.1f} GiB, and a machine with unified memory can freeze"
    elif spare < 0 and share is not None:
        yield "warning", f"{too_much}: it gets a smaller cache, and a build that cannot shrink it does not start"


def lint_memory(recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
    share = recipe.flags.value("--gpu-memory-utilization")
    if share and not (share.replace(".", "", 1).isdecimal() and 0 < float(share) <= 1):
        yield "problem", f"--gpu-memory-utilization is a share between 0 and 1, not {share}"
        return
    for gpu in gpus:
        if not recipe.canary:
            yield from _lint_share(recipe, float(share) if share else None, gpu)
        if recipe.settings.cache == "k8v4" and not architecture(gpu.arch).native_fp8:
            yield "warning", f"on {gpu.name}, vLLM clips the keys of k8v4: tqconf repro ampere-key-clip"
