"""The flags of Lucebox's `dflash_server`, which has chat endpoints only."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tqconf.outcomes import BadInput
from tqconf.recipes.llama import KEYS, UNQUANTIZED, VALUES
from tqconf.recipes.recipe import Recipe

PROGRAM = "dflash_server"


@dataclass(frozen=True)
class LuceboxRecipe(Recipe):
    ALIASES: ClassVar = {}
    CHAT_ONLY: ClassVar = True

    @property
    def cache(self) -> str | None:
        """Left to itself, it picks a quantized type by the length of the context."""
        types = [self.value(flag) or "auto" for flag in (VALUES, KEYS)]
        return next((name for name in types if name not in UNQUANTIZED), None)

    @property
    def speculation(self) -> str | None:
        return "dflash" if self.value("--draft") else None

    @property
    def drafts(self) -> int:
        return (self.number("--ddtree-budget") or 22) if self.speculation else 0

    @property
    def context(self) -> int | None:
        return self.number("--max-ctx")

    @property
    def chunk(self) -> int:
        return self.number("--chunk") or 512

    def control(self) -> "LuceboxRecipe":
        return self.with_flags(KEYS, "f16", VALUES, "f16")

    def without_speculation(self) -> "LuceboxRecipe":
        return self.without(*(flag[0] for flag in self.flags if flag[0].startswith(("--draft", "--ddtree"))))

    def on_canary(self) -> "LuceboxRecipe":
        raise BadInput("Lucebox cannot serve a canary: give it its real model")

    def model_words(self, canary_folder: Path | None) -> list[str]:
        return [str(self.model)]
