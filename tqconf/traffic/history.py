"""What came of a schedule, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from tqconf.servers.api import Counters, Load
from tqconf.servers.client import Message
from tqconf.traffic.schedule import Request


@dataclass
class Choice:
    """One answer, whole or joined from a stream."""

    text: str = ""
    finish_reasons: list[str] = field(default_factory=list)  # there should be one, at the end
    stop_reasons: list[str | int | None] = field(default_factory=list)  # beside those, if the server gives any
    text_after_finish: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[tuple[str, float]] = field(default_factory=list)  # of each token, with its text
    top_logprobs: list[dict[str, float]] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)
    prompt_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_ranks: list[dict[int, int | None]] = field(default_factory=list)
    message: Message = field(default_factory=Message)  # of a chat, in place of `text`


@dataclass
class Exchange:
    request: Request
    choices: dict[int, Choice] = field(default_factory=dict)
    usage: dict[str, Any] = field(default_factory=dict)
    refusal: str | None = None
    started: float = 0
    ended: float = 0
    counted: Counters | None = None  # by the server, if no other request ran meanwhile
    prompt_token_ids: list[int] = field(default_factory=list)  # if the server has told them
    arrivals: list[float] = field(default_factory=list)  # when each event with an answer's text came

    def used(self, part: str) -> int:
        return int(self.usage.get(f"{part}_tokens") or 0)

    @property
    def billed_hit(self) -> int | None:
        cached: int | None = (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return cached

    def overlaps(self, other: "Exchange") -> bool:
        return self.started <= other.ended and other.started <= self.ended


@dataclass
class History:
    exchanges: list[Exchange]  # in the order in which they started
    counted: Counters | None = None
    load_before: Load | None = None
    load_after: Load | None = None  # once the server has had time to come to rest
