"""What the cases of `tqconf check` are given: one user's flags and model, and what a build makes of them."""

from dataclasses import dataclass
from typing import NamedTuple

from reference_kernels.formats import PRESETS
from tqconf.outcomes.errors import Inconclusive
from tqconf.spec.architectures import DEFAULT_ARCH


class WeightBytes(NamedTuple):
    """The parts of a checkpoint that a server may or may not load."""

    language_model: int
    encoders: int  # of images and sound
    drafter: int


@dataclass(frozen=True)
class Deployment:
    name: str  # in case ids
    preset: str  # or another of vLLM's cache types
    flags: tuple[str, ...]  # of the server's command line
    model: str  # a Hugging Face config, as JSON
    model_is_own: bool  # whether that is the checkpoint's own file, and not an entry of the suite's table
    weight_bits: int  # of the checkpoint's linear layers
    gpu_bytes: int  # the memory of each of its GPUs
    weights: WeightBytes | None = None  # if the checkpoint's files are at hand
    arch: int = DEFAULT_ARCH  # of its GPUs

    @property
    def is_turboquant(self) -> bool:
        return self.preset in PRESETS


@dataclass(frozen=True)
class EffectiveSettings:
    """A deployment after the build's own aliases, defaults and fallbacks. The heads are those of one rank."""

    query_heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    hybrid: bool
    scoring_options: tuple[str, ...]  # those of a `Layer` that the model's quantized layers have
    gpus: int
    speculation: str | None
    drafts: int
    graph_mode: str  # before the attention backend has had its say
    largest_graph: int  # in tokens
    splits: int
    async_scheduling: bool
    prefix_caching: bool
    chunked_prefill: bool
    max_requests: int
    max_context: int
    max_chunk: int
    not_judged: tuple[str, ...]  # what it does that no case can judge, each with what to change
    memory: "MemorySettings"

    def describe(self, preset: str, graph_mode: str) -> str:
        """Return the settings in a sentence, with the graph mode that the build ends up with."""

        def switch(name: str, is_on: bool) -> str:
            return name if is_on else f"no {name}"

        rank = f" on each of {self.gpus} GPUs" if self.gpus > 1 else ""
        parts = [
            f"{preset}, {self.dtype}, {self.query_heads} query and {self.kv_heads} KV heads of {self.head_dim}{rank}",
            f"{self.speculation} with {self.drafts} drafts" if self.speculation else "no speculation",
            f"CUDA graphs {graph_mode}",
            switch("async scheduling", self.async_scheduling),
            switch("prefix cache", self.prefix_caching),
            f"up to {self.max_requests} requests" if self.max_requests > 1 else "one request at a time",
            f"context {self.max_context:,}",
            f"chunks of {self.max_chunk:,}" if self.chunked_prefill else "no chunked prefill",
        ]
        return ", ".join(parts)


@dataclass(frozen=True)
class MemorySettings:
    """How a deployment divides one GPU's memory."""

    share: float  # of the GPU, which the weights, the working memory and the cache fill
    pinned_bytes: int  # a flag may give the cache's size in bytes or in blocks, and then the share does not count
    pinned_blocks: int
    is_extensible: bool  # whether the cache is sized after the warm-up
    margin_bytes: int  # the least that such a cache leaves free
    reserved_bytes: int  # the part of that which torch may not take
    has_encoders: bool  # of images or sound
    not_modelled: tuple[str, ...]  # flags that may make more room than is estimated
    offloaded_weight_bytes: float
    attention_layers: int
    mlp_bytes: int  # the activations of the largest step, which are free while attention runs


class Limits(NamedTuple):
    """The values of flags with which a deployment fits. A 0 leaves a flag as it is."""

    context: int = 0
    requests: int = 0
    memory_percent: int = 0

    def for_a_context(self, context: int) -> "Limits":
        """Return the limits for a deployment with this context, which stays as it is if it is short enough."""
        return self._replace(context=0) if context <= self.context else self


class DoesNotStart(Inconclusive):
    """The build refuses the deployment's flags. One case fails for that, and the others cannot be judged."""


class Burst(NamedTuple):
    """The lengths of three prompts that arrive at once, in this order."""

    filler: int
    short: int
    longer: int
    short_is_cached: bool


def bursts(chunk: int, context: int) -> list[Burst]:
    """Return traffic that makes a scheduler go on with a short prompt in the step in which a longer one starts.

    The short prompt has either been served before, or is cut in two, since the filler leaves it only part of a step.
    A scheduler that cuts only at block edges needs the larger sizes.
    """
    budget = min(chunk, context - 16)
    lengths = [72, *(budget * tenths // 10 for tenths in (2, 3, 4, 6, 8))]
    return [
        Burst(budget - (0 if is_cached else length // 3), length, length + 8, is_cached)
        for length in lengths
        for is_cached in (True, False)
        if 48 <= length < budget - 8
    ]
