"""What the generator and the checker know of a server."""

from dataclasses import dataclass, field

from tqconf.canaries.chat import ChatFormat
from tqconf.canaries.vocabulary import DICE, name_of, text_of

USUAL_AT_ONCE, MOST_AT_ONCE = 8, 32
SMALL_CHUNK = 512  # tokens


@dataclass(frozen=True)
class Profile:
    fields: frozenset[str]  # of a request, which it takes
    context: int
    cache_tokens: int  # as it says. Older releases of vLLM understate a hybrid's, to less than one context.
    block: int = 16
    chunk: int = 2048
    at_once: int = USUAL_AT_ONCE  # requests that it runs side by side
    drafts: int = 0
    has_links: bool = False
    has_windows: bool = False  # sliding ones, behind which blocks are freed, so `cache_tokens` is far too low
    reads_text: bool = True  # whether its canary does
    separator: str = " "  # that the tokenizer of an earlier canary puts between two tokens
    no_chat: str | None = None  # why it gets no chats
    chat_format: ChatFormat = field(default_factory=ChatFormat)
    forces_calls: bool = False  # whether `tool_choice` holds the model to its own format of a call, and not to another
    is_fast: bool = False  # whether hundreds of tokens take it a second, and not a minute
    preempts: bool = True  # otherwise its requests have to fit its cache all at once
    policy: str | None = None  # by which it serves its queue, if traffic can make requests wait: fcfs or priority
    counts_traffic: bool = False  # whether it counts tokens and answers, and has no other clients
    penalizes_prompt: bool = False  # whether the frequency and presence penalties count the prompt's tokens too
    drafts_well: bool = False  # whether its drafter is known to be right for most words
    known_drafts: bool = False  # whether that is the hybrid's MTP head, whose every draft is known
    hit_block: int | None = None  # the distance between the ends of two prefix hits, if that is known

    def text_of(self, *tokens: int) -> str:
        return text_of(*tokens) if self.reads_text else self.separator.join(map(name_of, tokens))

    @property
    def longest(self) -> int:
        """The most tokens that a request may have, with its answer."""
        return self.context if self.preempts else min(self.context, self.cache_tokens // self.at_once) - 8

    @property
    def has_fine_points(self) -> bool:
        """Whether it takes chats, with vLLM's additions to the API."""
        return not self.no_chat and "return_token_ids" in self.fields

    @property
    def top_k_beside_top_p(self) -> int:
        """A top_k that cuts no die. In a step of over 64 rows, vLLM's kernel for top_p alone overflows on the dice.

        They lead all other tokens by 400 nats, which no real model does, so that is no fault to report.
        """
        return len(DICE) if self.at_once * (self.drafts + 1) > 64 else 0

    @property
    def scores_chunks(self) -> bool:
        """Whether the log-probabilities of a whole chunk of prompts take it seconds at most."""
        return self.is_fast or self.chunk <= SMALL_CHUNK

    @property
    def can_run_short(self) -> bool:
        """Whether the requests that it runs side by side can clearly outgrow its cache."""
        is_small = self.context <= self.cache_tokens < (self.at_once - 1) * self.context
        return self.preempts and is_small and not self.has_windows
