"""How a vLLM deployment divides one GPU's memory, and which contexts fit.

The build's planner says what a request takes of the cache. What is left for the cache is estimated here, with constants
that follow public logs and our own servers: see docs/figures.md.
"""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property

from tqconf.machine.gpus import GIB
from tqconf.spec.architectures import architecture
from tqconf.spec.deployment import Deployment, EffectiveSettings, Limits
from tqconf.spec.models import text_config
from tqconf.spec.planning import PlannedSizes

DRIVER_BYTES = 0.45 * GIB  # of a card's nominal size, which CUDA does not show
BUFFER_BYTES = 0.05 * GIB  # of the runner
KERNEL_BYTES = 0.25 * GIB  # vLLM's own CUDA library, which a compiled dense model of 16 bits does not load
COLLECTIVE_BYTES = 0.2 * GIB  # with several GPUs
GRAPH_BYTES, GRAPH_BYTES_PER_TOKEN = 0.08 * GIB, 0.0006 * GIB  # for each token of the largest graph
DRAFTER_GRAPH_BYTES = 0.15 * GIB
ENCODER_STEP_BYTES = 1.4 * GIB  # for the largest image
PENALTY_BYTES = 4  # for each request and word of the vocabulary: how often it has come
LOGIT_BYTES = 12  # a sampler holds three copies in float32
SCORED_PROMPT_BYTES = 1024 * 2.5  # for each word of the vocabulary: a prompt is scored in parts of 1,024 tokens
MARGIN_OVER_STEP = 0.75  # the extensible cache leaves at least this much free
# By whether the model is a hybrid, and over the activations of its MLP: all of a step's, and what PyTorch's allocator
# reserves for them beside a prompt's scores.
STEP_OVER_MLP = {False: 1.5, True: 2.1}
RESERVED_OVER_MLP = {False: 1.2, True: 2.05}
SCALE_BITS = 0.2  # that a weight of fewer than 8 bits takes for the scale of its group

LEAST_PERCENT = 70  # of the memory, down to which a smaller cache is tried
WORKING_ERROR = 0.3 * GIB
ERROR_OF_KNOWN_WEIGHTS, ERROR_OF_COUNTED_WEIGHTS = 0.01, 0.03  # as shares of them


def _encoder_bytes(model: dict[str, dict[str, int]]) -> int:
    """Count the attention and MLP weights of a vision encoder, which checkpoints leave in 16 bits."""
    vision = model.get("vision_config") or {}
    width, layers = vision.get("hidden_size", 0), vision.get("depth") or vision.get("num_hidden_layers", 0)
    return 2 * layers * width * (4 * width + 2 * vision.get("intermediate_size", 4 * width))


@dataclass(frozen=True)
class Fit:
    """All sizes are in bytes, for one GPU. A method that takes a context answers for that --max-model-len."""

    deployment: Deployment
    settings: EffectiveSettings
    planned: PlannedSizes

    @property
    def usable(self) -> float:
        return self.deployment.gpu_bytes - DRIVER_BYTES

    @cached_property
    def weights(self) -> float:
        memory, planned = self.settings.memory, self.planned
        if files := self.deployment.weights:
            drafter = files.drafter if self.settings.speculation == "mtp" else 0
            own = (files.language_model + drafter) / self.settings.gpus
            encoders = files.encoders
        else:  # embeddings stay in 16 bits, and so does a drafter in many checkpoints
            bits = self.deployment.weight_bits + (SCALE_BITS if self.deployment.weight_bits < 8 else 0)
            own = planned.layer_parameters * bits / 8 + 2 * (planned.embedding_parameters + planned.drafter_parameters)
            encoders = _encoder_bytes(json.loads(self.deployment.model))
        whole = own + (encoders / self.settings.gpus if memory.has_encoders else 0)
        return max(whole - memory.offloaded_weight_bytes, 0)

    @property
    def weights_error(self) -> float:
        is_known = self.deployment.weights or (self.deployment.model_is_own and self.deployment.weight_bits == 16)
        return self.weights * (ERROR_OF_KNOWN_WEIGHTS if is_known else ERROR_OF_COUNTED_WEIGHTS)

    @property
    def _cuda_context(self) -> float:
        """What is taken before vLLM starts to count."""
        return architecture(self.deployment.arch).context_gib * GIB

    @cached_property
    def _resident(self) -> float:
        settings, deployment = self.settings, self.deployment
        has_graphs = settings.largest_graph > 0
        parts = [
            (BUFFER_BYTES + architecture(deployment.arch).libraries_gib * GIB, True),
            (PENALTY_BYTES * self._vocabulary * settings.max_requests, True),
            (KERNEL_BYTES, settings.hybrid or deployment.weight_bits < 16 or not has_graphs),
            (GRAPH_BYTES + GRAPH_BYTES_PER_TOKEN * settings.largest_graph, has_graphs),
            (DRAFTER_GRAPH_BYTES, has_graphs and self.planned.drafter_parameters > 0),
            (COLLECTIVE_BYTES, settings.gpus > 1),
        ]
        return sum(size for size, is_taken in parts if is_taken)

    @cached_property
    def _vocabulary(self) -> int:
        return int(text_config(json.loads(self.deployment.model)).get("vocab_size", 0))

    @cached_property
    def _activations(self) -> float:
        settings, memory = self.settings, self.settings.memory
        return max(
            STEP_OVER_MLP[settings.hybrid] * memory.mlp_bytes,
            LOGIT_BYTES * self._vocabulary * min(settings.max_requests * (settings.drafts + 1), settings.max_chunk),
            ENCODER_STEP_BYTES if memory.has_encoders else 0,
        )

    @cached_property
    def step(self) -> float:
        """What the build keeps free for its largest step. The extensible cache counts the allocator's waste too."""
        memory = self.settings.memory
        reserved = SCORED_PROMPT_BYTES * self._vocabulary + RESERVED_OVER_MLP[self.settings.hybrid] * memory.mlp_bytes
        return max(self._activations, reserved if memory.is_extensible else 0)

    def _workspace(self, context: int) -> float:
        """Return what attention reserves. At most, that grows by one layer's keys and values in 16 bits."""
        settings, reserved = self.settings, self.planned.workspace_bytes
        growth = min(reserved / settings.max_context, 4 * settings.kv_heads * settings.head_dim)
        return reserved + growth * (context - settings.max_context)

    def working(self, context: int) -> float:
        return self._cuda_context + self._resident + self._workspace(context) + self.step

    @property
    def pinned(self) -> int:
        """The size that the flags give the cache, or 0."""
        memory = self.settings.memory
        return memory.pinned_blocks * self.planned.block_bytes or memory.pinned_bytes

    def cache(self, context: int) -> float:
        if self.pinned:
            return self.pinned
        memory = self.settings.memory
        budget = memory.share * self.usable
        if memory.is_extensible:  # it is sized after the warm-up, so the workspace counts too
            margin = max(memory.margin_bytes, MARGIN_OVER_STEP * self._activations)
            budget = min(budget, self.usable - self._cuda_context - margin) - self._workspace(context)
        return max(budget - self.weights - self._resident - self.step, 0)

    def spare(self, context: int) -> float:
        return self.usable - self.weights - self.working(context) - self.cache(context)

    @property
    def cache_error(self) -> float:
        """How far the cache's size may be off. A cache that the build sizes absorbs the errors of all other parts."""
        return 0 if self.pinned else self.weights_error + WORKING_ERROR

    @property
    def spare_error(self) -> float:
        return self.weights_error + WORKING_ERROR if self.pinned else 0

    def free_for_attention(self, context: int) -> tuple[float, float]:
        """Return the least and the most that is free while attention runs. The MLP's activations are, for certain."""
        memory = self.settings.memory
        spare = self.spare(context) - memory.reserved_bytes
        least = max(spare - self.spare_error, 0) + memory.mlp_bytes
        return least, max(least, spare + self.spare_error + self.step)

    def tokens(self) -> int:
        """Return the capacity that the build logs: how many whole contexts fit, times their length."""
        context, block = self.settings.max_context, self.planned.block_bytes
        return int(self.cache(context) // block * block / self.planned.request_bytes[context] * context)

    def _longest_context(self, unplanned_per_token: float) -> int:
        def fits(context: int) -> bool:
            return (
                self.planned.request_bytes[context] + self.planned.block_bytes <= self.cache(context) - self.cache_error
                and self.spare(context) >= self.spare_error
                and unplanned_per_token * context <= self.free_for_attention(context)[0]
            )

        return max(filter(fits, self.planned.request_bytes), default=0)

    def safe_limits(self, unplanned_per_token: float = 0) -> Limits:
        """Return the longest context that fits even if the estimate is off. A smaller cache may leave room for more."""
        memory = self.settings.memory
        best = Limits(context=self._longest_context(unplanned_per_token))
        for percent in () if self.pinned else range(math.ceil(100 * memory.share) - 1, LEAST_PERCENT, -1):
            lower = replace(self, settings=replace(self.settings, memory=replace(memory, share=percent / 100)))
            if (context := lower._longest_context(unplanned_per_token)) > best.context:
                best = Limits(context=context, memory_percent=percent)
        return best._replace(requests=self._most_requests())

    def _most_requests(self) -> int:
        """Return how many short requests fit side by side if a hybrid has fewer blocks than requests, or else 0."""
        least = self.cache(self.settings.max_context) - self.cache_error
        if not self.settings.hybrid or self.settings.max_requests * self.planned.block_bytes <= least:
            return 0
        return max(int(least // min(self.planned.request_bytes.values())), 1)

    def describe(self) -> str:
        context = self.settings.max_context
        source = "from their files" if self.deployment.weights else f"estimated for {self.deployment.weight_bits} bits"
        spare = self.spare(context)
        return (
            f"of {self.usable / GIB:.1f} GiB, the weights take {self.weights / GIB:.1f} ({source}), "
            f"working memory {self.working(context) / GIB:.1f} (estimated) "
            f"and the cache {self.cache(context) / GIB:.1f} ({'as the flags say' if self.pinned else 'estimated'}). "
            f"{abs(spare) / GIB:.1f} GiB are {'spare' if spare >= 0 else 'missing'}"
        )
