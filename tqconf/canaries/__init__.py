"""Real architectures whose weights are set by formula, so that they copy their prompt through the KV cache.

After token x, greedy decoding gives the token that followed x earlier. docs/serving.md says what that can show.
"""

from dataclasses import dataclass
from typing import Literal

from tqconf.spec.models import attention_heads, layer_types

Kind = Literal["hybrid", "dense"]


@dataclass(frozen=True)
class Canary:
    kind: Kind
    heads: int
    kv_heads: int
    version: int = 2  # the suite only writes this one. A running server may have version 1, without links and dice.

    @property
    def head_dim(self) -> int:
        return 256 if self.kind == "hybrid" else 128

    @property
    def name(self) -> str:
        return f"{self.kind}-canary-{self.heads}x{self.kv_heads}" + (f"-v{self.version}" if self.version > 1 else "")

    @property
    def has_dice(self) -> bool:
        return self.version > 1

    @property
    def has_links(self) -> bool:
        return self.version > 1 and self.kind == "hybrid"

    @property
    def has_mtp(self) -> bool:
        return self.kind == "hybrid"

    @classmethod
    def like(cls, model: str) -> "Canary":
        """Return the canary with the kind and the head counts of a model of fixtures/models.yaml."""
        heads, kv_heads, _ = attention_heads(model)
        return cls("hybrid" if "recurrent" in layer_types(model).values() else "dense", heads, kv_heads)


CANARIES: dict[Kind, Canary] = {"hybrid": Canary("hybrid", 8, 2), "dense": Canary("dense", 4, 2)}
