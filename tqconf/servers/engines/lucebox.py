"""Lucebox's `dflash_server`, which has chat endpoints only."""

import re
from dataclasses import replace
from typing import Any

from tqconf.canaries import dflash, lucebox
from tqconf.canaries.files import cached_for_lucebox
from tqconf.machine.gpus import Gpu
from tqconf.servers.api import Counters, ServerInfo, Settings
from tqconf.servers.engines.base import Recipe, ServingEngine, gpus_for_numbers
from tqconf.servers.engines.canary_choice import canary_for
from tqconf.servers.engines.llama import KEYS, UNQUANTIZED, VALUES, LlamaServerApi
from tqconf.servers.process import Command
from tqconf.servers.transport import Transport
from tqconf.text.bad_input import BadInput

# These need a second real model or the real one's experts, reach another server, or keep files between runs.
_BOUND_TO_MODEL = (
    r"--(chat-template-file|prefill-(compression|threshold|keep-ratio|curve|drafter|skip-park|upstream-.*)|kvflash.*"
    r"|spark.*|freq|collect-routing|adaptive-experts|ds4-.*|draft-ipc-.*|kv-cache-.*|disk-prefix-cache.*)"
)


class Lucebox(LlamaServerApi, ServingEngine):
    program = r".*dflash_server"
    owned_by = "lucebox"
    cache_flags = (KEYS, VALUES)
    context_flag = "--max-ctx"
    has_completions = False

    def settings(self, recipe: Recipe) -> Settings:
        flags = recipe.flags
        types = [flags.value(name) or "auto" for name in (VALUES, KEYS)]  # by itself, it picks a quantized type
        numbers = re.findall(r"(?:cuda:|--(?:target|draft)-gpu )(\d+)", " ".join(flags.words))
        drafts = (flags.number("--ddtree-budget") or 22) if "--ddtree" in flags else dflash.BLOCK - 1
        return Settings(
            cache=next((name for name in types if name not in UNQUANTIZED), None),
            speculation="dflash" if flags.value("--draft") else None,
            drafts=drafts if flags.value("--draft") else 0,
            context=flags.number("--max-ctx"),
            chunk=flags.number("--chunk") or self.default_chunk,
            gpus=gpus_for_numbers(numbers),
        )

    def control(self, recipe: Recipe) -> Recipe:
        return recipe.with_flags(KEYS, "f16", VALUES, "f16")

    def without_speculation(self, recipe: Recipe) -> Recipe:
        return recipe.without_flags(r"--(draft|ddtree).*")

    def on_canary(self, recipe: Recipe) -> Recipe:
        canary = canary_for(recipe)
        if canary.kind != "hybrid":
            raise BadInput(f"Lucebox cannot serve a {canary.kind} canary, only the hybrid: give it its real model")
        recipe = recipe.with_limit("--max-ctx", 4096, "tokens of context")
        if recipe.flags.value("--draft"):
            recipe = recipe.with_flags("--draft", lucebox.DRAFTER)
        return recipe.with_canary(canary, _BOUND_TO_MODEL)

    def is_owner(self, name: str) -> bool:
        return name == "dflash"

    def request_fields(self, *, cached: bool) -> dict[str, Any]:
        """Use its own name for the penalty. No field of a request turns its prefix cache off."""
        return {"repetition_penalty": 1}

    def read_info(self, transport: Transport, model: dict[str, Any]) -> ServerInfo | None:
        """It serves one request at a time, in one context and with one recurrent state."""
        prefixes = transport.optional_json("/props").get("prefix_cache")
        if not prefixes or not (info := super().read_info(transport, model)):
            return None
        caches = bool(prefixes.get("capacity"))
        return replace(info, capacity=info.context, blocks=1, slots=1, slots_may_share=False, caches_prefixes=caches)

    def read_counters(self, transport: Transport) -> Counters | None:
        """It counts only the hits of its prefix cache, so each stands for one token."""
        hits = transport.optional_json("/props").get("prefix_cache", {}).get("lifetime_hits")
        return None if hits is None else Counters(cached=hits)

    def accepted_share(self, answer: dict[str, Any]) -> float | None:
        """Its rate is a share of the block. Without --ddtree that counts the first token, which is no draft."""
        rate = answer["usage"].get("accept_rate")
        return None if rate is None else max(rate * dflash.BLOCK - 1, 0) / (dflash.BLOCK - 1)

    def counters_in(self, event: dict[str, Any]) -> Counters | None:
        """Return nothing: its `timings` count neither drafts nor cached tokens."""
        return None

    def command(self, recipe: Recipe, host: str, port: int, gpu: Gpu | None) -> Command:
        folder, path = None, str(recipe.model)
        if recipe.canary:
            folder = cached_for_lucebox(recipe.canary)
            path = str(folder / lucebox.TARGET)
            recipe = recipe.with_flags("--chat-template-file", str(folder / lucebox.TEMPLATE))
            if recipe.flags.value("--draft"):
                recipe = recipe.with_flags("--draft", str(folder / lucebox.DRAFTER))
        return Command([*recipe.launch, path, *recipe.flags.words, "--host", host, "--port", str(port)], reads=folder)
