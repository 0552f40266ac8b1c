"""The flags of `llama-server` and its forks."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tqconf.canaries import CANARIES, Canary
from tqconf.canaries.files import GGUF
from tqconf.models import attention_heads
from tqconf.recipes.recipe import Recipe

KEYS, VALUES = "--cache-type-k", "--cache-type-v"
_SPECULATION = ("--spec-", "--draft", "--model-draft", "--mtp-head")


@dataclass(frozen=True)
class LlamaRecipe(Recipe):
    ALIASES: ClassVar = {
        "-m": "--model",
        "-md": "--model-draft",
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
        types = [self.value(VALUES), self.value(KEYS)]
        return next((name for name in types if name not in (None, "f32", "f16", "bf16")), None)

    @property
    def speculation(self) -> str | None:
        kind = self.value("--spec-type") or ("draft_model" if self.value("--model-draft") else "none")
        return None if kind == "none" else "ngram" if kind.startswith("ngram") else kind

    @property
    def drafts(self) -> int:
        return (self.number("--spec-draft-n-max") or self.number("--draft-max") or 16) if self.speculation else 0

    @property
    def context(self) -> int | None:
        return self.number("--ctx-size")

    @property
    def chunk(self) -> int:
        return self.number("--ubatch-size") or 512

    def control(self) -> "LlamaRecipe":
        return self.without(KEYS, VALUES)

    def without_speculation(self) -> "LlamaRecipe":
        return self.without(*(flag[0] for flag in self.flags if flag[0].startswith(_SPECULATION)))

    def on_canary(self) -> "LlamaRecipe":
        """Only the dense canary has a GGUF."""
        canary = Canary("dense", *attention_heads(self.geometry)[:2]) if self.geometry else CANARIES["dense"]
        untested = [] if self.canary else ["the model's head size" if self.geometry else "the model's head geometry"]
        recipe = self.with_flags("--ctx-size", str(self.context or 4096))
        if self.speculation not in (None, "ngram"):
            recipe, untested = recipe.without_speculation(), [*untested, "speculation"]
        return recipe._on(canary, *untested)

    def model_words(self, canary_folder: Path | None) -> list[str]:
        model = canary_folder / GGUF if canary_folder else self.model
        return ["--model", str(model)] if model else []
