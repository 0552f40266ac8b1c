"""What can be seen to be wrong with a recipe before it boots."""

import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from reference_kernels.formats import PRESETS, SlotFormat
from tqconf.cards import GIB, Card
from tqconf.models import attention_heads, model_config, text_config
from tqconf.recipes.llama import VALUES, LlamaRecipe
from tqconf.recipes.recipe import Recipe, starts_container
from tqconf.recipes.vllm import CACHE, VllmRecipe

Remark = tuple[str, str]  # "problem" or "warning", and what it is
GENESIS_TOKEN_BUDGET = 4096


def _block_tokens(recipe: VllmRecipe) -> int | None:
    """A Gated DeltaNet hybrid's block holds as many bytes as one recurrent state."""
    text = text_config(model_config(recipe.geometry)) if recipe.geometry else {}
    if "linear_num_value_heads" not in text or recipe.cache not in PRESETS:
        return None
    state = text["linear_num_value_heads"] * text["linear_key_head_dim"] * text["linear_value_head_dim"]
    state *= 4 if text.get("mamba_ssm_dtype") == "float32" else 2
    return int(1.03 * state / (text["num_key_value_heads"] * SlotFormat.of(recipe.cache, text["head_dim"]).size))


def _of_flags(recipe: VllmRecipe) -> Iterator[Remark]:
    if recipe.cache and (recipe.cache not in PRESETS or recipe.cache == recipe.value(CACHE)):
        yield "problem", f"{recipe.value(CACHE)} is no preset: choose turboquant_{', turboquant_'.join(PRESETS)}"
    budget, block = recipe.chunk, _block_tokens(recipe)
    if block and budget < block and recipe.value("--enable-prefix-caching") is not None:
        yield (
            "problem",
            f"a block has about {block} tokens, and --max-num-batched-tokens is {budget}: many builds refuse that",
        )
    if recipe.speculation and not recipe.switched_off("async-scheduling") and not recipe.graphs.startswith("FULL"):
        yield "warning", "turning full graphs off does not cure speculation unless --no-async-scheduling is set too"
    if recipe.geometry and attention_heads(recipe.geometry)[0] % (recipe.number("--tensor-parallel-size") or 1):
        yield "problem", "--tensor-parallel-size does not divide the model's heads"
    if "xxhash" in (recipe.value("--prefix-caching-hash-algo") or "") and not recipe.launch and not find_spec("xxhash"):
        yield "problem", "--prefix-caching-hash-algo needs a package that is not installed: pip install xxhash"
    variables = dict(recipe.environment)
    if "GENESIS_ENABLE_P5B_KV" in variables:
        yield "warning", "Genesis v7.51 reads GENESIS_ENABLE_P5B, not GENESIS_ENABLE_P5B_KV"
    if (
        "GENESIS_ENABLE_P65_TURBOQUANT_SPEC_CG_DOWNGRADE" in variables
        and recipe.speculation
        and not recipe.switched_off("async-scheduling")
    ):
        yield "warning", "Genesis P65 does not cure speculation unless --no-async-scheduling is set too"
    genesis = any(name.startswith("GENESIS_") for name in variables)
    if genesis and budget > GENESIS_TOKEN_BUDGET and "GENESIS_PREALLOC_TOKEN_BUDGET" not in variables:
        yield (
            "warning",
            f"Genesis may size its buffers too small: set GENESIS_PREALLOC_TOKEN_BUDGET={budget}",
        )


def _on_cards(recipe: VllmRecipe, cards: list[Card]) -> Iterator[Remark]:
    if recipe.cards > len(cards):
        yield "problem", f"it needs {recipe.cards} GPU{'s' * (recipe.cards > 1)}, and this machine shows {len(cards)}"
    share = recipe.value("--gpu-memory-utilization") or "0.9"
    if not share.replace(".", "", 1).isdigit() or not 0 < float(share) <= 1:
        yield "problem", f"--gpu-memory-utilization is a share between 0 and 1, not {share}"
        return
    for card in cards[: recipe.cards]:
        spare = card.free_bytes - float(share) * card.total_bytes
        if not recipe.canary and spare < 0:
            yield "problem", f"it takes {share} of {card.name}, of which only {card.free_bytes / GIB:.1f} GiB are free"
        elif not recipe.canary and card.unified and spare < 8 * GIB:
            yield "warning", f"it leaves the host {spare / GIB:.1f} GiB, and a machine with unified memory can freeze"
        if card.arch < 89 and recipe.cache == "k8v4":
            yield "warning", f"on {card.name}, vLLM clips the keys of k8v4: tqconf repro ampere-key-clip"


def mistakes(recipe: Recipe, cards: list[Card]) -> Iterator[Remark]:
    if recipe.launch and not shutil.which(recipe.launch[0]):
        yield "problem", f"{recipe.launch[0]} is not an installed program"
    in_container = starts_container(recipe.launch)
    if str(recipe.model).startswith(("/", ".")) and not in_container and not Path(str(recipe.model)).exists():
        yield "problem", f"there is no model at {recipe.model}"
    if recipe.cache is None:
        yield "problem", "it does not ask for a quantized cache"
    if isinstance(recipe, VllmRecipe):
        yield from _of_flags(recipe)
        yield from _on_cards(recipe, cards)
    elif (
        isinstance(recipe, LlamaRecipe)
        and recipe.value("--flash-attn") == "off"
        and recipe.value(VALUES) == recipe.cache
    ):
        yield "problem", "a quantized value cache needs --flash-attn on"
