"""What the planning cases ask of an engine: boot a model as far as an allocated cache, with no weights."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from tqconf.spec.deployment import Deployment

Drafter = Literal["ngram", "mtp", "draft_model", "eagle3", "dflash"]

PLANNED_CONTEXT = 131072
PLANNED_BYTES = 8 * 2**30


class JsonFlag(dict[str, Any]):
    """The value of a flag that takes JSON. It has a hash, since plans are cached by their requests."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self))


@dataclass(frozen=True)
class PlanRequest:
    model: str  # of fixtures/models.yaml
    preset: str | None  # None: an unquantized cache
    tensor_parallel: int = 1
    drafts: int = 0
    drafter: Drafter = "ngram"
    batch_tokens: int = 8192
    prefix_caching: bool = False
    unquantized_layers: tuple[int, ...] = ()
    depth: int | None = None  # None: the few layers that the fixture has
    settings: tuple[tuple[str, object], ...] = ()  # further ones, by the engine's own names
    deployment: Deployment | None = None  # its model and flags stand in place of all but the preset
    cache_bytes: int | None = None  # for a deployment whose flags do not pin the cache. None: plenty, whatever they pin

    @classmethod
    def of(cls, deployment: Deployment, cache_bytes: int | None = None) -> "PlanRequest":
        return cls(deployment.name, deployment.preset, deployment=deployment, cache_bytes=cache_bytes)

    @property
    def control(self) -> "PlanRequest":
        """The same with an unquantized cache. It has few layers, since all of a model's would not fit."""
        return replace(self, preset=None, unquantized_layers=(), depth=None)


@dataclass(frozen=True)
class LayerPlan:
    kind: Literal["turboquant", "float", "recurrent"]
    block_tokens: int
    page_bytes: int  # padding included
    content_bytes: int  # what a block needs: of an attention layer, as its allocated cache shows


@dataclass(frozen=True)
class PlannedSizes:
    """What a deployment takes on one GPU, by the build's own planner, model and runner."""

    block_bytes: int
    request_bytes: dict[int, int]  # of the cache, by context: the deployment's own, and others up to the model's limit
    token_bytes: int  # what one more token adds to a long request
    workspace_bytes: int
    layer_parameters: int
    embedding_parameters: int
    drafter_parameters: int  # that it does not share with the model


@dataclass(frozen=True)
class CachePlan:
    layers: dict[int, LayerPlan]  # by index in the model
    drafter_layers: list[LayerPlan]
    tokens: float  # how many fit in PLANNED_BYTES, as requests of PLANNED_CONTEXT
    graph_mode: str
    decode_graph_tokens: list[int]  # the size of each full graph for decode batches
    first_step_tokens: int  # what the scheduler takes of a prompt longer than its budget
    steps: list[list[tuple[int, int]]]  # of a deployment's `bursts`: each request's cached and new tokens
    sizes: PlannedSizes | None  # of a deployment
