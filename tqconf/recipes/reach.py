"""Which of the conditions that faults and requirements name in `only_with` a recipe cannot meet."""

from tqconf.models import attention_heads, layer_types
from tqconf.recipes.recipe import Recipe
from tqconf.recipes.vllm import VllmRecipe


def ruled_out(recipe: Recipe) -> list[str]:
    """What is unknown is not ruled out."""
    if not isinstance(recipe, VllmRecipe):
        return []
    has = {
        "speculation": recipe.speculation is not None,
        "graphs": recipe.graphs != "NONE",
        "full-graphs": recipe.graphs.startswith("FULL"),
        "async-scheduling": not recipe.switched_off("async-scheduling"),
        "batching": recipe.number("--max-num-seqs") != 1,
        "unchunked-prefill": recipe.switched_off("enable-chunked-prefill"),
        "8-bit-keys": recipe.cache == "k8v4",
        "bfloat16": recipe.value("--dtype") not in ("float16", "half"),
        "skipped-layers": recipe.value("--kv-cache-dtype-skip-layers") is not None,
    }
    if recipe.geometry:
        types = layer_types(recipe.geometry).values()
        has["hybrid"], has["scoring-options"] = "recurrent" in types, "sliding" in types
        has["unusual-head-size"] = attention_heads(recipe.geometry)[2] not in (64, 128, 256)
    elif recipe.canary:
        has |= {"hybrid": recipe.canary.kind == "hybrid", "scoring-options": False, "unusual-head-size": False}
    return [condition for condition, met in has.items() if not met]
