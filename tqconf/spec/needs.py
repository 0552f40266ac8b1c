"""What a case needs of the subject and of the server. A case with a need that is not met is left out of the run."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from enum import Enum


class Need(Enum):
    """Each member has its meaning, and the reason that a report gives when it is not met.

    Baselines store a member's name, so renaming one takes an entry in report/migrate.py. The texts may change freely.
    """

    KERNELS = "store and decode can be called", "only requests reach this server's build"
    ENGINE = "an attention backend can be driven", "the subject has only kernels"
    E2E = "a model can be served", "the subject has only kernels"
    VLLM_SLOTS = "the cache has vLLM's layout", "the subject has a layout of its own"
    BLOCKS = "the cache is paged", "ggml has neither pages nor Triton kernels"
    TRITON = "the kernels may be Triton's", "ggml has neither pages nor Triton kernels"
    PLANNER = "the build plans its own cache", "the reference has no planner"
    HTTP_SERVER = "a real server serves the model", "the reference has no server"
    GPU = "the run has a GPU", "needs a GPU"

    CANARY = "the model is a canary", "the server has a real model, not a canary"
    LINKS = "the canary depends on its recurrent state", "only a hybrid canary from version 2 on has a lasting state"
    DICE = "the canary has tokens with known odds", "only a canary from version 2 on has tokens with known odds"
    TRAFFIC = (
        "the server can take generated traffic",
        "traffic needs vLLM or llama-server with a canary from version 2 on, and with no GPU a dense or hybrid one",
    )
    BALLAST = "the canary has a real model's proportions", "only built-in servers have the canary with ballast"
    REAL_MODEL = "the model is trained", "a canary has no language: give a real model with --tq-server or --tq-recipe"
    SPECULATION = "the server drafts tokens", "the server does not speculate"
    CONTROL = "there is a control", "there is no unquantized server to compare with: see --tq-control"
    TIMING = "the server's speed is of interest", "this server is not timed"
    COMPLETIONS = "the server has /v1/completions", "the server has only chat"
    CHAT_ONLY = "the server lacks /v1/completions", "the server has completions, which show more than chat"
    MAY_CRASH = "a crash would do no harm", "it can crash a faulty server: allow that with --tq-may-crash"
    CACHE_EVIDENCE = "the cache type can be seen", "only --tq-control can show that a real model's cache is quantized"
    KNOWN_CONTEXT = "the context length is known", "the server does not tell its context length"
    SLOTS = "requests can choose a slot", "the server is no llama-server"
    SLOT_FILES = (
        "a slot can be saved to a file",
        "slots are saved only by a llama-server that the suite starts directly or in a container",
    )
    CACHE_REUSE = "cached tokens move to close a gap", "the recipe has no --cache-reuse"
    CONTEXT_SHIFT = "a full context drops its oldest tokens", "the recipe has no --context-shift"

    @property
    def reason(self) -> str:
        return str(self.value[1])

    @property
    def slug(self) -> str:
        """The name as files have it, such as `may-crash`."""
        return self.name.lower().replace("_", "-")


OF_THE_SUBJECT = list(Need)[: list(Need).index(Need.GPU) + 1]  # the others are for a server to meet


@dataclass(frozen=True)
class MinContext:
    """The need for a context of this many tokens. A server that does not tell its context is taken to meet it."""

    tokens: int
    reason = "the server's context is shorter"
    slug = "min-context"


def unmet(needs: Iterable[Need | MinContext], met: Set[Need], context: int | None) -> list[Need | MinContext]:
    """Return the needs that are not met. Nothing is met unless a subject or a server lists it."""

    def is_met(need: Need | MinContext) -> bool:
        return need.tokens <= (context or need.tokens) if isinstance(need, MinContext) else need in met

    return [need for need in needs if not is_met(need)]
