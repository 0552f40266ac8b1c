"""What the planning cases ask of an engine: boot a model as far as an allocated cache, with no weights."""

from dataclasses import dataclass, replace
from typing import Literal

PLANNED_CONTEXT = 131072
PLANNED_BYTES = 8 * 2**30


@dataclass(frozen=True)
class PlanRequest:
    model: str  # of fixtures/models.yaml
    preset: str | None  # None: an unquantized cache
    tensor_parallel: int = 1
    drafts: int = 0  # by ngram
    batch_tokens: int = 8192
    prefix_caching: bool = False
    unquantized_layers: tuple[int, ...] = ()

    @property
    def control(self) -> "PlanRequest":
        return replace(self, preset=None, unquantized_layers=())


@dataclass(frozen=True)
class LayerPlan:
    kind: Literal["turboquant", "float", "recurrent"]
    block_tokens: int
    page_bytes: int  # padding included
    content_bytes: int  # what a block needs: of an attention layer, as its allocated cache shows


@dataclass(frozen=True)
class CachePlan:
    layers: dict[int, LayerPlan]  # by index in the model
    tokens: float  # how many fit in PLANNED_BYTES, as requests of PLANNED_CONTEXT
    graph_mode: str
    decode_graph_tokens: list[int]  # the size of each full graph for decode batches
    first_step_tokens: int  # what the scheduler takes of a prompt longer than its budget
