"""The flags of `vllm serve`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tqconf.canaries import CANARIES, Canary
from tqconf.models import attention_heads
from tqconf.outcomes import BadInput
from tqconf.recipes.recipe import Recipe

CACHE, SPECULATION, COMPILATION = "--kv-cache-dtype", "--speculative-config", "--compilation-config"
CONTROL_CONTEXT = 16384  # a real model's unquantized cache is four times the size, so its context is cut
CANARY_CONTEXT = 16384


@dataclass(frozen=True)
class VllmRecipe(Recipe):
    ALIASES: ClassVar = {
        "-cc": COMPILATION,
        "-sc": SPECULATION,
        "-tp": "--tensor-parallel-size",
        "-q": "--quantization",
    }
    BOUND_TO_MODEL: ClassVar = (
        r"--(quantization.*|.*tokenizer.*|.*revision|load-format|hf-.*|.*chat-template.*|.*generation-config"
        r"|.*tool-.*|reasoning-.*|.*lora.*|.*moe.*|.*expert.*|.*mm-.*|rope-.*|kv-cache-dtype-skip-layers"
        r"|gpu-memory-utilization|kv-cache-memory.*|num-gpu-blocks-override|cpu-offload-gb|served-model-name)"
    )

    def config(self, flag: str) -> dict[str, Any]:
        """A flag that takes JSON, together with its dotted spellings."""
        try:
            whole = json.loads(self.value(flag) or "{}")
        except ValueError as error:
            raise BadInput(f"{self.name}: {flag} is not valid JSON: {error}") from None
        dotted = {f[0].partition(".")[2].replace("-", "_"): f[-1] for f in self.flags if f[0].startswith(f"{flag}.")}
        return (whole if isinstance(whole, dict) else {}) | dotted

    def with_config(self, flag: str, **settings: object) -> "VllmRecipe":
        if self.value(flag) is None:
            return self.with_flags(*(f"{flag}.{name}={value}" for name, value in settings.items()))
        return self.with_flags(flag, json.dumps(json.loads(self.value(flag) or "{}") | settings))

    @property
    def cache(self) -> str | None:
        name = self.value(CACHE) or "auto"
        return None if name == "auto" else name.removeprefix("turboquant_")

    @property
    def speculation(self) -> str | None:
        config = self.config(SPECULATION)
        method = str(config.get("method", "draft_model")) if config else None
        return "mtp" if method and method.endswith("mtp") else method

    @property
    def drafts(self) -> int:
        count = str(self.config(SPECULATION).get("num_speculative_tokens", 1))
        return (int(count) if count.isdigit() else 1) if self.speculation else 0

    @property
    def context(self) -> int | None:
        return self.number("--max-model-len")

    @property
    def chunk(self) -> int:
        return self.number("--max-num-batched-tokens") or 2048

    @property
    def cards(self) -> int:
        return (self.number("--tensor-parallel-size") or 1) * (self.number("--pipeline-parallel-size") or 1)

    @property
    def graphs(self) -> str:
        if self.value("--enforce-eager") is not None:
            return "NONE"
        return str(self.config(COMPILATION).get("cudagraph_mode", "FULL_AND_PIECEWISE")).upper()

    def switched_off(self, feature: str) -> bool:
        return self.value(f"--no-{feature}") is not None

    def control(self) -> "VllmRecipe":
        control = self.without(CACHE, "--kv-cache-dtype-skip-layers")
        if self.canary:
            return control._with_canary_memory()
        return control.with_flags("--max-model-len", str(min(self.context or CONTROL_CONTEXT, CONTROL_CONTEXT)))

    def without_speculation(self) -> "VllmRecipe":
        return self.without(SPECULATION)

    def on_canary(self) -> "VllmRecipe":
        canary = self.canary or (Canary.like(self.geometry) if self.geometry else CANARIES["hybrid"])
        recipe, untested = self, []
        if not self.canary and not (self.geometry and attention_heads(self.geometry)[2] == canary.head_size):
            untested.append("the model's head size" if self.geometry else "the model's head geometry")
        if self.speculation not in (None, "ngram", "mtp" if canary.kind == "hybrid" else None):
            recipe, untested = self.without_speculation(), [*untested, SPECULATION]
        elif "model" in (drafter := self.config(SPECULATION)):
            own = {"method": self.speculation, **{key: value for key, value in drafter.items() if key != "model"}}
            recipe = self.without_speculation().with_flags(SPECULATION, json.dumps(own))
        defaults = {
            "--max-model-len": self.context or CANARY_CONTEXT,
            "--max-num-seqs": self.value("--max-num-seqs") or 4,
        }
        recipe = recipe._on(canary, *untested).with_flags(*(f"{name}={value}" for name, value in defaults.items()))
        if canary.kind == "hybrid":
            # Triton's kernels are the only ones on the target cards; Hopper's default needs FlashInfer.
            recipe = recipe.with_flags("--language-model-only", "--gdn-prefill-backend=triton")
        return recipe._with_canary_memory()

    def _with_canary_memory(self) -> "VllmRecipe":
        """Room for a few requests and no more, so that servers share a card and poison can fill the cache."""
        assert self.canary
        float_layers = {"hybrid": 0.5 if self.cache else 2, "dense": 4.5 if self.cache else 6}[self.canary.kind]
        token_bytes = float_layers * 4 * self.canary.kv_heads * self.canary.head_size
        tokens = 2 * (self.context or CANARY_CONTEXT) + 2**16  # a hybrid's states and large blocks take the rest
        return self.with_flags("--kv-cache-memory-bytes", str(int(tokens * token_bytes)))

    def model_words(self, canary_folder: Path | None) -> list[str]:
        return [str(canary_folder or self.model)]
