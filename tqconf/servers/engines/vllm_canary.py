"""Turn a vLLM recipe into one that serves a canary: which canary, with which drafter, in how much memory."""

from dataclasses import replace

from reference_kernels.formats import PRESETS
from tqconf.canaries import Canary, ballast, dflash, dflash2
from tqconf.canaries.files import DFLASH2_FOLDER, DRAFTER_FOLDER
from tqconf.canaries.vocabulary import CONTEXT
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.canary_choice import canary_for
from tqconf.servers.engines.vllm_flags import SKIP_LAYERS, SPECULATION, drafter_fields, with_drafter, without_drafter
from tqconf.spec.cache_types import UNQUANTIZED_BITS, vllm_cache_type

CANARY_CONTEXT = 16384
CANARY_REQUESTS = 4  # unless a recipe says otherwise
CROWDED_REQUESTS = 8  # enough to outgrow the cache
MOST_EMULATED_REQUESTS = 32  # traffic sends no more at once
SMALL_OFFLOADING = "--kv-offloading-size=0.25"  # GiB, which hold a few of a canary's caches
TOKENS_PER_STATE = 512  # a block that holds a recurrent state takes at most the room of so many tokens
_BOUND_TO_MODEL = (
    r"--(quantization.*|.*tokenizer.*|.*revision|load-format|hf-.*|.*chat-template.*|.*generation-config"
    r"|model-loader-.*|safetensors-.*|config-format|ignore-patterns|enable-extensible-kv-cache|offload-.*|cpu-offload-params"
    r"|.*tool-.*|reasoning-.*|.*lora.*|.*moe.*|.*expert.*|.*mm-.*|rope-.*"
    r"|gpu-memory-utilization|kv-cache-memory.*|num-gpu-blocks-override|cpu-offload-gb|served-model-name|device-ids"
    r"|logprobs-mode|max-logprobs)|-ep"
)
_NEEDS_A_GPU = r"--(.*-parallel-size.*|distributed-executor-backend|api-server-count|worker-cls)"
_BOUND_TO_DRAFT_MODEL = ("model", "quantization", "revision", "code_revision")  # fields of --speculative-config


def served_on_canary(recipe: Recipe) -> Recipe:
    canary = canary_for(recipe)
    drafter = drafter_fields(recipe)
    untested = []
    if not _can_draft(canary, recipe):
        recipe = without_drafter(recipe)
        untested.append(SPECULATION)
    elif "model" in drafter or drafter_folder(canary, recipe):
        own = {key: value for key, value in drafter.items() if key not in _BOUND_TO_DRAFT_MODEL}
        if drafter_folder(canary, recipe) == DFLASH2_FOLDER:  # only its model tells it from DFlash
            own["model"] = DFLASH2_FOLDER
        recipe = with_drafter(recipe, {"method": recipe.settings.speculation} | own)
        untested += ["the recipe's own draft model"] if drafter.get("model") != own.get("model") else []
    if canary.kind == "hybrid" and not recipe.flags.switch("--language-model-only"):
        recipe = recipe.without_flags("--no-language-model-only").with_flags("--language-model-only")
        untested += [] if recipe.canary else ["any vision encoder"]
    recipe = _without_layer_numbers(recipe).with_canary(canary, _BOUND_TO_MODEL, *untested)
    if (recipe.settings.context or 0) > CONTEXT:
        recipe = recipe.with_flags(f"--max-model-len={CONTEXT}").with_untested(
            f"more than {CONTEXT:,} tokens of context"
        )
    recipe = recipe.with_limit("--max-model-len", CANARY_CONTEXT, "tokens of context")
    recipe = recipe.with_limit("--max-num-seqs", CANARY_REQUESTS, "requests at once")
    return with_canary_memory(recipe, canary)


def _without_layer_numbers(recipe: Recipe) -> Recipe:
    """Leave only kinds of layer unquantized, such as `sliding_window`. A number means a layer of the real model."""
    skipped = (recipe.flags.value(SKIP_LAYERS) or "").split()
    kinds = [word for word in skipped if not word.isdigit()]
    if kinds == skipped:
        return recipe
    recipe = recipe.with_untested(SKIP_LAYERS)
    return recipe.with_flags(SKIP_LAYERS, *kinds) if kinds else recipe.without_flags(SKIP_LAYERS)


def _can_draft(canary: Canary, recipe: Recipe) -> bool:
    """Tell whether the canary has the recipe's kind of drafter, if the recipe has one."""
    speculation = recipe.settings.speculation
    if speculation == "dflash" and dflash.HEADS % (recipe.flags.number("--tensor-parallel-size") or 1):
        return False
    return speculation in (None, "ngram", *canary.family.drafters)


def drafter_folder(canary: Canary, recipe: Recipe) -> str | None:
    """Return the drafter's folder within the canary's, if it is a model of its own. The hybrid's MTP head is not."""
    match canary.kind, recipe.settings.speculation:
        case "hybrid", "dflash" if dflash2.is_named_in(str(drafter_fields(recipe).get("model"))):
            return DFLASH2_FOLDER
        case ("hybrid", "dflash") | ("gemma4", "mtp"):
            return DRAFTER_FOLDER
    return None


def _float_layers(recipe: Recipe, canary: Canary) -> float:
    """Return how many unquantized layers would take as much as the canary's cache, with its drafter's and padding."""
    unquantized = 4 if canary.kind == "hybrid" else 6
    if canary.kind == "gemma4" and 3 * recipe.settings.chunk > (recipe.settings.context or CANARY_CONTEXT):
        unquantized = 8  # its sliding layers are the wider ones, and keep two whole chunks
    if recipe.settings.cache in PRESETS:  # which leave a dense model's first and last two layers unquantized
        return {"hybrid": 1, "dense": 4.5}.get(canary.kind, unquantized)
    kind = vllm_cache_type(recipe.settings.cache)
    return unquantized * min((kind.bits + 1) / UNQUANTIZED_BITS, 1) if kind else unquantized


def with_canary_memory(recipe: Recipe, canary: Canary) -> Recipe:
    """Size the cache for little more than one whole context, so that traffic and poison can fill it."""
    if canary.width:
        return recipe.with_flags(f"--kv-cache-memory-bytes={_ballast_cache_bytes(recipe, canary)}")
    token_bytes = _float_layers(recipe, canary) * 4 * canary.kv_heads * canary.head_dim
    if recipe.settings.speculation == "dflash":
        token_bytes += dflash.CACHE_BYTES_PER_TOKEN
    tokens = 1.25 * (recipe.settings.context or CANARY_CONTEXT)
    if canary.kind != "dense":  # for recurrent states, or for the padding of layers that are unlike each other
        tokens = 1.2 * tokens + TOKENS_PER_STATE * (
            16 + 2 * recipe.settings.drafts + (recipe.settings.most_requests or 0)
        )
    return recipe.with_flags(f"--kv-cache-memory-bytes={int(tokens * token_bytes)}")


def without_a_gpu(recipe: Recipe, arch: int) -> Recipe | None:
    """Return the recipe for the symbolic model, if that has its layers and its drafter. It runs as one process."""
    canary, settings = recipe.canary, recipe.settings
    if not canary or canary.kind not in ("hybrid", "dense") or settings.speculation not in (None, "mtp", "ngram"):
        return None
    recipe = replace(recipe.without_flags(_NEEDS_A_GPU), emulated_arch=arch)
    recipe = recipe.with_flags(f"--max-model-len={min(settings.context or CANARY_CONTEXT, CANARY_CONTEXT)}")
    recipe = recipe.with_flags(
        f"--max-num-seqs={min(settings.most_requests or CANARY_REQUESTS, MOST_EMULATED_REQUESTS)}"
    )
    if settings.offloads:
        recipe = recipe.with_flags(SMALL_OFFLOADING)
    return with_canary_memory(recipe, canary)


def _ballast_cache_bytes(recipe: Recipe, canary: Canary) -> int:
    """Return the room for one whole context, which all requests share, and for the states and tail of each."""
    drafts = recipe.settings.drafts
    blocks = CANARY_REQUESTS * (4 + drafts)  # each counted as large as a request's whole state
    context = recipe.settings.context or CANARY_CONTEXT
    wanted = context * ballast.cache_bytes_per_token(canary, recipe.settings.cache) + blocks * ballast.STATE_BYTES
    return int(wanted * (1.2 if drafts else 1.05))  # the drafter's layer, and the padding of vLLM's groups of layers
