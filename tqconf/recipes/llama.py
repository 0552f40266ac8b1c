"""The flags of `llama-server` and its forks."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tqconf.canaries import CANARIES, Canary
from tqconf.canaries.files import DRAFTER, GGUF
from tqconf.models import attention_heads
from tqconf.recipes.recipe import Recipe, starts_container

KEYS, VALUES, DRAFT_MODEL = "--cache-type-k", "--cache-type-v", "--model-draft"
UNQUANTIZED = (None, "f32", "f16", "bf16")
_SPECULATION = re.compile(r"draft|dflash|^--spec-|^--mtp-head|^-ct[kv]d$")


@dataclass(frozen=True)
class LlamaRecipe(Recipe):
    ALIASES: ClassVar = {
        "-m": "--model",
        "-md": DRAFT_MODEL,
        "--spec-draft-model": DRAFT_MODEL,
        "-ctk": KEYS,
        "-ctv": VALUES,
        "-c": "--ctx-size",
        "-ub": "--ubatch-size",
        "-fa": "--flash-attn",
    }
    BOUND_TO_MODEL: ClassVar = r"--(mmproj.*|lora.*|chat-template.*|reasoning.*|rope-.*|yarn-.*|override-.*|alias)"

    @property
    def cache(self) -> str | None:
        """Of the values if they are quantized, since those are what a canary can measure."""
        return next((name for name in (self.value(VALUES), self.value(KEYS)) if name not in UNQUANTIZED), None)

    @property
    def speculation(self) -> str | None:
        kind = (self.value("--spec-type") or "none").removeprefix("draft-")
        if kind in ("none", "simple"):
            return "draft_model" if self.value(DRAFT_MODEL) else None
        return "ngram" if kind.startswith("ngram") else kind

    @property
    def drafts(self) -> int:
        return (self.number("--spec-draft-n-max") or self.number("--draft-max") or 16) if self.speculation else 0

    @property
    def context(self) -> int | None:
        return self.number("--ctx-size")

    @property
    def chunk(self) -> int:
        return self.number("--ubatch-size") or 512

    @property
    def launches_directly(self) -> bool:
        """A wrapper might ignore `--help` and start a server, or run it where this machine's folders are not."""
        return len(self.launch) == 1 and self.launch[0].endswith("llama-server")

    @property
    def features(self) -> frozenset[str]:
        has = {
            "slot-files": self.launches_directly or starts_container(self.launch),
            "cache-reuse": self.number("--cache-reuse") is not None,
            "context-shift": self.value("--context-shift") is not None,
        }
        return frozenset(["llama", *filter(has.get, has)])

    def control(self) -> "LlamaRecipe":
        return self.without(KEYS, VALUES)

    def without_speculation(self) -> "LlamaRecipe":
        return self.without(*(flag[0] for flag in self.flags if _SPECULATION.search(flag[0])))

    def on_canary(self) -> "LlamaRecipe":
        """Only the dense canary has a GGUF. It comes with a draft model, but no MTP head or DFlash drafter."""
        canary = Canary("dense", *attention_heads(self.geometry)[:2]) if self.geometry else CANARIES["dense"]
        untested = [] if self.canary else ["the model's head size" if self.geometry else "the model's head geometry"]
        recipe = self.with_flags("--ctx-size", str(self.context or 4096))
        if self.speculation == "draft_model":
            recipe = recipe.with_flags(DRAFT_MODEL, DRAFTER)
        elif self.speculation not in (None, "ngram"):
            recipe, untested = recipe.without_speculation(), [*untested, "speculation"]
        return recipe._on(canary, *untested)

    def model_words(self, canary_folder: Path | None) -> list[str]:
        model = canary_folder / GGUF if canary_folder else self.model
        return ["--model", str(model)] if model else []
