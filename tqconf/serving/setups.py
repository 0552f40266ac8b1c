"""The servers of a run: the built-in canaries, a user's recipe, or one that is already running."""

import json
from dataclasses import dataclass, replace

from reference_kernels.formats import PRESETS
from tqconf.canaries import CANARIES, Canary, Kind
from tqconf.recipes.recipe import Recipe
from tqconf.recipes.vllm import VllmRecipe

DRAFTS = 3
GIVEN = "given"  # a user's server, in case ids: the same for every recipe, so that reports compare
FEATURES = {  # needs that few servers meet, and why the others do not
    "llama": "the server is no llama-server",
    "slot-files": "slots are saved only by a llama-server that the suite starts directly or in a container",
    "cache-reuse": "the recipe has no --cache-reuse",
    "context-shift": "the recipe has no --context-shift",
}


@dataclass(frozen=True)
class Setup:
    """What is known of a server before any case runs."""

    name: str
    source: Recipe | str  # or its URL
    canary: Canary | None
    cache: str | None  # None: unquantized, or not known
    speculation: str | None
    drafts: int
    context: int | None
    chunk: int
    control: "Setup | None" = None
    slow: bool = False
    timed: bool = True
    lacks: tuple[tuple[str, str], ...] = ()  # more needs of cases that it cannot meet, and why
    features: frozenset[str] = frozenset()
    chat_only: bool = False

    @classmethod
    def of(cls, recipe: Recipe, name: str = GIVEN) -> "Setup":
        control = cls.of(recipe.control().renamed(f"{recipe.name}-control"), "control") if recipe.cache else None
        facts = recipe.canary, recipe.cache, recipe.speculation, recipe.drafts, recipe.context, recipe.chunk
        return cls(name, recipe, *facts, control, features=recipe.features, chat_only=recipe.CHAT_ONLY)

    @property
    def without_speculation(self) -> "Setup | None":
        if isinstance(self.source, str) or not self.speculation:
            return None
        return Setup.of(self.source.without_speculation().renamed(f"{self.source.name}-no-speculation"))

    def cannot_meet(self, need: str) -> str | None:
        """Why a case that has this need does not run on this server."""
        unmet = {
            "canary": None if self.canary else "the server has a real model, not a canary",
            "text": "a canary has no language: give a real model with --tq-server or --tq-recipe"
            if self.canary
            else None,
            "speculation": None if self.speculation else "the server does not speculate",
            "control": None if self.control else "there is no unquantized server to compare with: see --tq-control",
            "timing": None if self.timed else "this server is not timed",
            "completions": "the server has only chat" if self.chat_only else None,
            "chat-only": None if self.chat_only else "the server has completions, which show more than chat",
            **{feature: why for feature, why in FEATURES.items() if feature not in self.features},
        }
        if need.isdigit() and self.context and int(need) > self.context:
            return "the server's context is shorter"
        return dict(self.lacks).get(need) or unmet.get(need)


def _built_in(kind: Kind, preset: str, speculation: str | None, context: int, label: str | None = None) -> Setup:
    """Graph mode, scheduling and prefix caching stay at the build's defaults, which is what users get."""
    name = "+".join(filter(None, [kind, preset, speculation, label]))
    recipe = VllmRecipe(name, CANARIES[kind]).with_flags(
        f"--kv-cache-dtype=turboquant_{preset}", f"--max-model-len={context}", "--max-num-batched-tokens=8192"
    )
    if speculation:
        lookup = {"prompt_lookup_max": 3, "prompt_lookup_min": 1} if speculation == "ngram" else {}
        config = {"method": speculation, "num_speculative_tokens": DRAFTS, **lookup}
        recipe = recipe.with_flags("--speculative-config", json.dumps(config))
    setup = Setup.of(recipe.on_canary(), name)
    return replace(setup, slow=preset != "4bit_nc" or label is not None, timed=kind == "hybrid")


def built_in(*, serving: bool) -> list[Setup]:
    """Those that are timed come last. With no real server there is no speculation, and a context that suits a CPU."""
    if not serving:
        return [_built_in(kind, preset, None, 2400) for preset in PRESETS for kind in CANARIES]
    rows: list[tuple[Kind, str | None]] = [("dense", None), ("dense", "ngram"), ("hybrid", "mtp"), ("hybrid", None)]
    longest = [_built_in(kind, preset, None, 140_000, "128k") for preset in PRESETS for kind in CANARIES]
    return [_built_in(kind, preset, how, 16384) for preset in PRESETS for kind, how in rows] + longest
