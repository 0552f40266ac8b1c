"""Lucebox's `dflash_server`, which has chat endpoints only."""

import re
from typing import Any

from tqconf.machine.gpus import Gpu
from tqconf.servers.api import Counters, Settings
from tqconf.servers.engines.base import Recipe, ServingEngine, gpus_for_numbers
from tqconf.servers.engines.llama import KEYS, UNQUANTIZED, VALUES, LlamaServerApi
from tqconf.servers.process import Command


class Lucebox(LlamaServerApi, ServingEngine):
    program = r".*dflash_server"
    cache_flags = (KEYS, VALUES)
    has_completions = False

    def settings(self, recipe: Recipe) -> Settings:
        flags = recipe.flags
        types = [flags.value(name) or "auto" for name in (VALUES, KEYS)]  # by itself, it picks a quantized type
        numbers = re.findall(r"(?:cuda:|--(?:target|draft)-gpu )(\d+)", " ".join(flags.words))
        return Settings(
            cache=next((name for name in types if name not in UNQUANTIZED), None),
            speculation="dflash" if flags.value("--draft") else None,
            drafts=(flags.number("--ddtree-budget") or 22) if flags.value("--draft") else 0,
            context=flags.number("--max-ctx"),
            chunk=flags.number("--chunk") or self.default_chunk,
            gpus=gpus_for_numbers(numbers),
        )

    def control(self, recipe: Recipe) -> Recipe:
        return recipe.with_flags(KEYS, "f16", VALUES, "f16")

    def without_speculation(self, recipe: Recipe) -> Recipe:
        return recipe.without_flags(r"--(draft|ddtree).*")

    def request_fields(self, *, cached: bool) -> dict[str, Any]:
        """Use its own name for the penalty. No field of a request turns its prefix cache off."""
        return {"repetition_penalty": 1}

    def counters_in(self, event: dict[str, Any]) -> Counters | None:
        """Return nothing: its `timings` count neither drafts nor cached tokens."""
        return None

    def command(self, recipe: Recipe, host: str, port: int, gpu: Gpu | None) -> Command:
        return Command([*recipe.launch, str(recipe.model), *recipe.flags.words, "--host", host, "--port", str(port)])
