"""The ways in which traffic can go wrong. Each has a case of its own, so that a known one hides no other."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from tqconf.canaries.vocabulary import name_of
from tqconf.report.causes import counted
from tqconf.traffic.history import Exchange

_IN_EVERY_CHAT = ("messages", "tools", "chat_template_kwargs")


class Aspect(Enum):
    """Each member has the symptom of its failure, and what a user of the server would see."""

    TOKENS = "wrong-tokens", "An answer does not follow from its prompt"
    STREAM = "tokens-dropped", "Tokens are missing from an answer, or come twice"
    STATE = "recurrent-state-lost", "An answer has lost its recurrent state, and stays fluent"
    ONE_TOKEN_PROMPT = "one-token-prompt-in-a-batch", "A prompt of one token gets a wrong answer beside other requests"
    ENDING = "wrong-ending", "An answer ends too early or too late, or gives the wrong reason"
    SAMPLING = "wrong-sampling", "A request is not sampled as it asks to be"
    PENALTIES = "wrong-penalties", "A request's penalties are not those of its own tokens"
    BIAS = "wrong-bias", "A request gets tokens that it has forbidden or biased against"
    GRAMMAR = "grammar-broken", "An answer does not follow its grammar"
    LOGPROBS = "wrong-logprobs", "Log-probabilities are wrong, or belong to other tokens"
    LIMITS = "wrong-refusal", "A request that fits is refused, or one that does not is served"
    USAGE = "wrong-usage", "The count of tokens that a client is billed for is wrong"
    PREFIX_HITS = "prefix-hit-lost", "A conversation's past is computed again at each turn"
    SHARED_PREFIX = "shared-prefix-lost", "A system prompt that requests share is computed again for each"
    SALT = "salt-ignored", "One tenant can tell from the prefix cache what another has asked"
    DRAFTS = "drafts-stop", "Speculation stops paying, so the server is slow"
    IDLE = "not-idle", "Requests that have ended keep their memory or go on running, until the server stalls"
    ORDER = "served-out-of-turn", "A request waits for others that came later or are less urgent"
    METRICS = "wrong-metrics", "The server's metrics disagree with what its clients have got"
    CHAT = "wrong-chat", "A chat's messages do not all reach the model, or its answer does not reach the client whole"
    REASONING = "wrong-reasoning", "Reasoning is lost, or mixed up with the answer"
    TOOL_CALLS = "wrong-tool-call", "A tool call is lost or damaged"
    TOOL_STREAMS = "wrong-tool-stream", "The pieces of a streamed tool call do not join to the whole one"
    JSON_SCHEMA = "schema-not-kept", "An answer is not held to its JSON schema, or is damaged by it"
    JSON_OBJECT = "not-json", "An answer that has to be a JSON object is not held to that"
    ROLE = "role-missing", "An answer does not say that it is the assistant's, so strict clients reject it"
    FINE_POINTS = "chat-option-mishandled", "A chat with a less common option, schema or answer goes wrong"
    HELD_BACK = "held-back-text-lost", "The end of an answer is lost if it looks like the start of a tag"

    @property
    def symptom(self) -> str:
        return str(self.value[0])

    @property
    def users_see(self) -> str:
        return str(self.value[1])

    def __str__(self) -> str:
        return self.name.lower()


OF_CHATS = list(Aspect)[list(Aspect).index(Aspect.CHAT) :]
# Neither the cache nor speculation has a part in these, so they do not decide whether a deployment is safe.
OF_THE_CHAT_API = [Aspect.JSON_OBJECT, Aspect.ROLE, Aspect.HELD_BACK, Aspect.FINE_POINTS]
OF_OPERATIONS = [Aspect.ORDER, Aspect.METRICS]


def names_of(tokens: Iterable[int]) -> str:
    return " or ".join(map(name_of, sorted(tokens))) or "the end"


class Wrong(Exception):
    """Ends the check of one request."""

    def __init__(self, aspect: Aspect, what: str) -> None:
        self.aspect, self.what = aspect, what


@dataclass(frozen=True)
class TrafficFinding:
    aspect: Aspect
    what: str
    exchange: Exchange | None = None  # None if it is about the whole history

    @property
    def company(self) -> str:
        """Whether others ran beside the request. A baseline tells by this a new fault from a known one under load."""
        return "alone" if self.exchange and self.exchange.counted else "in company"

    def __str__(self) -> str:
        if self.exchange is None:
            return f"{self.aspect.users_see}: {self.what}"
        request = self.exchange.request
        given, asked = request.fields.given(), f"a prompt of {counted(len(request.prompt), 'token')}"
        if request.chat:
            given |= {name: value for name, value in request.chat.body.items() if name not in _IN_EVERY_CHAT}
            asked = f"a chat of {counted(len(request.prompt), 'token')}"
        fields = ", ".join(f"{name}={str(value)[:60]}" for name, value in given.items())
        asked += f" with {fields}" if fields else ""
        return f"{self.aspect.users_see}: for {asked}, sent {self.company}, {self.what}"
