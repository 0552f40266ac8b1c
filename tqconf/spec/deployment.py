"""What the cases of `tqconf check` are given: one user's flags and model, and what a build makes of them."""

from dataclasses import dataclass
from typing import NamedTuple

from tqconf.outcomes.errors import Inconclusive


@dataclass(frozen=True)
class Deployment:
    name: str  # in case ids
    preset: str
    flags: tuple[str, ...]  # of the server's command line
    model: str  # a Hugging Face config, as JSON
    model_is_own: bool  # whether that is the checkpoint's own file, and not an entry of the suite's table
    weight_bits: int  # of the checkpoint's linear layers
    gpu_bytes: int  # the memory of each of its GPUs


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
    cache_is_pinned: bool  # a flag gives the cache's size, and the share does not count
    measured_margin_bytes: int | None  # the least that stays free if the cache is sized after the warm-up; else None
    offloaded_weight_bytes: float
    attention_layers: int
    mlp_bytes: int  # the activations of the largest step, which are free while attention runs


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
