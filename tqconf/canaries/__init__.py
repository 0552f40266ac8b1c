"""Real architectures whose weights are set by formula, so that they copy their prompt through the KV cache.

After token x, greedy decoding gives the token that followed x earlier. docs/how-it-works.md says what that shows.
"""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tqconf.spec.models import attention_heads, layer_types

Kind = Literal["hybrid", "dense", "gemma4", "nemotron-h"]


class Family(NamedTuple):
    stands_for: str  # a model of fixtures/models.yaml
    architecture: str  # its class in transformers
    gguf_architecture: str
    head_dims: tuple[int, ...]  # of each attention layer
    drafters: tuple[str, ...] = ()  # those of its own. Any canary can have n-gram drafts or a draft model.

    @property
    def is_recurrent(self) -> bool:
        return "recurrent" in layer_types(self.stands_for).values()


FAMILIES: dict[Kind, Family] = {
    "hybrid": Family("qwen3.6-27b", "Qwen3_5ForConditionalGeneration", "qwen35", (256, 256), ("mtp", "dflash")),
    "dense": Family("qwen3-8b", "LlamaForCausalLM", "llama", (128,) * 6),
    "gemma4": Family("gemma-4", "Gemma4ForCausalLM", "gemma4", (256, 256, 256, 512, 256, 512), ("mtp",)),
    "nemotron-h": Family("nemotron-h", "NemotronHForCausalLM", "nemotron_h", (128,) * 3),
}


_MODEL_NAMES: dict[Kind, str] = {
    "hybrid": r"qwen-?3([._][56]|-(coder-)?next)",
    "gemma4": r"gemma[-_]?4(?!b)",
    "nemotron-h": r"nemotron[-_](h|3|nano[-_]\d+b[-_]v2)\b",
}


def family_named_in(text: str) -> Kind | None:
    """Return the family of the real model that the text names, unless that is a plain one, or is not known."""
    return next((kind for kind, name in _MODEL_NAMES.items() if re.search(name, text, re.IGNORECASE)), None)


@dataclass(frozen=True)
class Canary:
    kind: Kind
    heads: int
    kv_heads: int  # of its full-attention layers
    # The suite only writes this one. A running server may have version 2, which has the same weights and cannot read
    # text, or version 1, which also lacks links and dice.
    version: int = 3
    width: int = 0  # the hidden size of a hybrid with ballast: see ballast.py

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def head_dim(self) -> int:
        """The head size of its full-attention layers."""
        return self.family.head_dims[-1]

    def kv_heads_of(self, head_dim: int) -> int:
        """Return the KV heads of its layers with this head size. Gemma 4's sliding layers have four times as many."""
        return self.kv_heads if head_dim == self.head_dim else math.gcd(4 * self.kv_heads, self.heads)

    @property
    def name(self) -> str:
        version = f"-v{self.version}" if self.version > 1 else ""
        ballast = f"-w{self.width}" if self.width else ""
        return f"{self.kind}-canary-{self.heads}x{self.kv_heads}{version}{ballast}"

    @property
    def has_dice(self) -> bool:
        return self.version > 1

    @property
    def reads_text(self) -> bool:
        return self.version > 2

    @property
    def has_links(self) -> bool:
        return self.version > 1 and self.family.is_recurrent

    @classmethod
    def like(cls, model: str) -> "Canary":
        """Return the canary with the family and the head counts of a model of fixtures/models.yaml."""
        heads, kv_heads, _ = attention_heads(model)
        for kind, family in FAMILIES.items():
            if family.stands_for == model:
                return cls(kind, heads, kv_heads)
        return cls("hybrid" if "recurrent" in layer_types(model).values() else "dense", heads, kv_heads)


CANARIES: dict[Kind, Canary] = {
    "hybrid": Canary("hybrid", 8, 2),
    "dense": Canary("dense", 4, 2),
    "gemma4": Canary("gemma4", 8, 2),
    "nemotron-h": Canary("nemotron-h", 4, 2),
}
