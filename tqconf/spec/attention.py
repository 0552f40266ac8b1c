"""What kernel and engine cases ask of a subject. `Layer` and `Kernels` are public, through `tqconf.subjects.api`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from reference_kernels.codecs import Codec
from reference_kernels.formats import DEFAULT_PRESET, SlotFormat
from reference_kernels.oracle import Scoring
from tqconf.outcomes.errors import HarnessError


@dataclass(frozen=True)
class Layer:
    """One attention layer. The defaults are small, because the interpreter's time grows with each of them."""

    preset: str = DEFAULT_PRESET
    head_size: int = 128
    query_heads: int = 4
    kv_heads: int = 2
    page_size: int = 16
    dtype: torch.dtype = torch.float16
    splits: int = 2  # how many ways a kernel may split the context: a hint that must not change the result
    scale: float | None = None  # None: head_size ** -0.5
    soft_cap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    window: int | None = None
    sinks: tuple[float, ...] | None = None

    @property
    def format(self) -> SlotFormat:
        return SlotFormat.of(self.preset, self.head_size)

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale or self.head_size**-0.5, self.soft_cap, self.alibi_slopes, self.window, self.sinks)


class Kernels(Protocol):
    """Store and decode for one layer. A cache is uint8 [pages, page_size, kv_heads, slot_bytes]."""

    slot_bytes: int

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Write token i of keys and values [tokens, kv_heads, head_size] to slot `slots[i]`, unless it is negative."""

    def decode(self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        """Attend each request's one query, [requests, query_heads, head_size], to its `lengths[i]` cached tokens."""


@runtime_checkable
class PlannedKernels(Protocol):
    """Kernels whose decode begins with a plan on the host, which a server makes once for all of its layers."""

    def planned_decode(
        self, queries: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
    ) -> Callable[[], object]:
        """Make the plan, and return the rest of the decode."""


@dataclass(frozen=True)
class RowType:
    """The cache type of keys, or of values, where each has its own."""

    name: str
    size: int  # bytes for one head
    codec: Codec | None  # None if the suite does not know the layout


class Declined(HarnessError):
    """The subject said that it has no kernel for a call, before running it."""


class PairKernels(Kernels, Protocol):
    """The kernels of a subject that has `pairs`. A slot is a key's row and then a value's. A call may be `Declined`."""

    row_types: tuple[RowType, RowType]

    def roundoffs(self, tokens: int) -> tuple[float, float]:
        """Return a `RowFormat`'s two roundoffs, for this many tokens and for queries that q8_0 holds exactly."""


@dataclass(frozen=True)
class EngineConfig:
    """The settings that an engine is started with."""

    layer: Layer = Layer()
    model: Literal["dense", "hybrid"] = "dense"
    speculation: str | None = None  # a kind of drafter, such as "ngram" or "mtp"
    drafts: int = 3
    graphs: str | None = None  # a vLLM graph mode; None leaves the choice to the build
    chunked_prefill: bool = True
    max_requests: int = 4
    max_context: int = 512
    max_chunk: int | None = None  # the most tokens in a step; None: a whole context
    cache_tokens: int | None = None  # None: a whole context for each request
    layers: int = 1  # that run in each step, all with the shape of `layer`
    groups: int = 1  # KV cache groups of those layers. Each has a block table, slots and a plan of its own
    tensor_parallel: int = 1  # unless `flags` say; `layer` has the heads of one rank
    model_kv_heads: int | None = None  # where there are fewer than ranks, some ranks have copies
    flags: tuple[str, ...] = ()  # a deployment's, for the settings that have no field here

    @property
    def step_tokens(self) -> int:
        return self.max_chunk or self.max_context

    @property
    def decode_len(self) -> int:
        """The number of tokens that a request brings to a step once its prompt is done."""
        return 1 + self.drafts if self.speculation else 1

    def group_of(self, layer: int) -> int:
        return layer * self.groups // self.layers


@dataclass(frozen=True)
class Batch:
    """One step's inputs for one KV cache group. The device tensors are views of buffers that stay where they are."""

    query_starts: Tensor
    lengths: Tensor
    block_table: Tensor
    slots: Tensor
    host_query_starts: Tensor
    host_lengths: Tensor  # only an upper bound
    prefilling: Tensor  # on the host
    max_query_len: int
    max_length: int  # only an upper bound


@dataclass(frozen=True)
class GraphMode:
    """The CUDA graph mode that the build resolved to, and which batches have their attention replayed."""

    name: str
    decode: bool
    mixed: bool


class Backend(Protocol):
    """Attention layers as an engine drives them: planned once on the host, then run so that a graph can capture it."""

    slot_bytes: int
    graph_mode: GraphMode
    decode_threshold: int  # requests with at most this many new tokens go first in a batch

    def plan(self, batches: Sequence[Batch], *, capturing: bool) -> Any:
        """Plan a step on the host, from one batch for each KV cache group."""

    def forward_context(self, plan: Any, tokens: int) -> AbstractContextManager[object]:
        """Return the one context in which all layers of a step run. The run that measures memory has no plan."""

    def run(self, plan: Any, layer: int, queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor) -> Tensor:
        """Store the new tokens of one layer, and attend."""

    def profile(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        """Run a layer as the build does to measure its memory, before there is a cache."""

    def lock_workspace(self) -> bool:
        """Do what the build's runner does to the workspace after capturing. Tell whether it can then no longer grow."""

    def workspace(self) -> Tensor:
        """Return the scratch memory that layers share."""


class Subject(Protocol):
    """An implementation under test. Its `SubjectKind` says which of these methods it has."""

    presets: tuple[str, ...]  # its own, if its cache does not have vLLM's layout

    def kernels(self, layer: Layer) -> Kernels: ...

    def backend(self, config: EngineConfig) -> Backend: ...

    def describe(self) -> dict[str, str]: ...
