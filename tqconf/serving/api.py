"""What cases ask of a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tqconf.canaries.vocabulary import tokens_in

Prompt = str | Sequence[int]


@dataclass
class Reply:
    text: str = ""
    count: int = 0  # of tokens
    logprobs: list[dict[str, float]] = field(default_factory=list)  # by token text, at each step; may be empty
    first_seconds: float = 0.0  # from the request to the first token
    decode_seconds: float = 0.0  # from the first token to the last

    @property
    def tokens(self) -> list[int]:
        """Of a canary."""
        return tokens_in(self.text)


@dataclass(frozen=True)
class Facts:
    """What a server says of itself. None is what it does not say."""

    model: str
    context: int | None = None
    cache: str | None = None
    capacity: int | None = None  # tokens in the KV cache
    engine: str | None = None


@dataclass(frozen=True)
class Counters:
    """Tokens since the server started."""

    drafted: int = 0
    accepted: int = 0
    cached: int = 0  # of prompts, found in the prefix cache


class Server(Protocol):
    @property
    def facts(self) -> Facts: ...

    def generate(
        self,
        prompt: Prompt,
        count: int,
        *,
        logprobs: int = 0,
        cached: bool = False,
        on_first: Callable[[], None] | None = None,
    ) -> Reply:
        """The next `count` tokens, chosen greedily. Only with `cached` may the prompt hit the prefix cache."""
