"""What cases ask of a server."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from operator import add, sub
from typing import Any, Protocol

from tqconf.canaries.vocabulary import tokens_in

Prompt = str | Sequence[int]


@dataclass
class Reply:
    text: str = ""
    count: int = 0  # of tokens
    logprobs: list[dict[str, float]] = field(default_factory=list)  # by token text, at each step; may be empty
    first_seconds: float = 0.0  # from the request to the first token
    pieces: list[str] = field(default_factory=list)  # the text as it came. A busy server joins several steps' tokens
    arrivals: list[float] = field(default_factory=list)  # when each piece came, by `time.perf_counter`

    @property
    def decode_seconds(self) -> float:
        """The time from the first token to the last."""
        return self.arrivals[-1] - self.arrivals[0] if self.arrivals else 0

    @property
    def tokens(self) -> list[int]:
        """The reply's token ids. Only a canary's text maps back to ids."""
        return tokens_in(self.text)


@dataclass(frozen=True)
class Settings:
    """What a server was started with, as far as that is known."""

    cache: str | None  # such as 4bit_nc or q4_0; None is unquantized, or not known
    speculation: str | None
    drafts: int  # draft tokens in one step
    context: int | None
    chunk: int  # the most prompt tokens in one step
    gpus: int = 1
    most_requests: int | None = None  # that it runs side by side
    caches_prefixes: bool = True  # False if its prefix cache is known to be off
    offloads: bool = False  # whether it keeps evicted blocks in the host's memory
    policy: str | None = None  # by which it serves its queue

    @property
    def batches(self) -> bool:
        return self.most_requests != 1


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself. A field is None if the server does not say."""

    model: str
    context: int | None = None
    cache_type: str | None = None  # in the server's own words
    preset: str | None = None  # the same as `Settings.cache` has it
    capacity: int | None = None  # tokens in the KV cache
    blocks: int | None = None  # in the pool that keys, values and recurrent states share
    version: str | None = None
    slots: int | None = None  # requests that it runs side by side
    caches_prefixes: bool = True
    block_tokens: int | None = None
    slots_may_share: bool = False  # the cache may then hold only one context, and `capacity` is an upper bound


@dataclass(frozen=True)
class Counters:
    """What a server has counted since it started."""

    drafted: int = 0
    accepted: int = 0
    cached: int = 0  # tokens of prompts that were found in the prefix cache
    reloaded: int = 0  # and those that were found in an offloaded cache
    generated: int = 0
    preemptions: int = 0
    prompted: int = 0
    looked_up: int = 0  # tokens of prompts, in the prefix cache
    finished: int = 0  # answers

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Counters") -> "Counters":
        return Counters(*map(sub, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Load:
    """How busy a server is at one moment."""

    requests: int  # running or waiting
    cache_used: float = 0  # the share that requests hold, without what is only kept for prefix hits

    def exceeds(self, other: "Load") -> bool:
        return self.requests > other.requests or self.cache_used > other.cache_used


class Server(Protocol):
    def info(self) -> ServerInfo: ...

    def generate(self, prompt: Prompt, count: int, *, logprobs: int = 0, cached: bool = False, **more: Any) -> Reply:
        """Return the next `count` tokens, greedy by default. Only `cached` lets the prompt hit the prefix cache."""
