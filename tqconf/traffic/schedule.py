"""A schedule of requests as plain data, and its file."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from typing_extensions import TypedDict

from tqconf.canaries.vocabulary import DICE, ECHOES, FILLERS
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import SCHEMA, parse_json, read_text, replace_file, validate

MOST_FILE_MIB = 32
MOST_CLIENTS = 64
_STRICT = pydantic.ConfigDict(extra="forbid")
Token = Annotated[int, pydantic.Field(ge=0, lt=ECHOES.stop)]
Prompt = Annotated[list[Token], pydantic.Field(min_length=1)]
Seconds = Annotated[float, pydantic.Field(ge=0, le=60)]


class Repetition(TypedDict):
    """An answer ends once a pattern of such a size has come so many times in a row."""

    min_pattern_size: pydantic.PositiveInt
    max_pattern_size: pydantic.PositiveInt
    min_count: Annotated[int, pydantic.Field(ge=2)]


@pydantic.with_config(_STRICT)
@dataclass(frozen=True)
class Fields:
    """The optional fields of a request, under vLLM's names. Each default is the value that changes nothing."""

    more_prompts: list[Prompt] | None = None  # they go into `prompt`, which is then a list of prompts
    stream: bool = False
    stream_interval: int | None = None
    n: pydantic.PositiveInt = 1
    temperature: pydantic.NonNegativeFloat = 0
    top_k: Annotated[int, pydantic.Field(ge=0, le=len(DICE))] = 0
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: pydantic.PositiveFloat = 1
    logit_bias: dict[Token, float] | None = None
    allowed_token_ids: list[Token] | None = None
    bad_words: list[str] | None = None
    structured_outputs: list[list[Token]] | None = None  # the tokens that a grammar allows at each place, until it ends
    stop: list[str] | None = None
    stop_token_ids: list[Token] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    repetition_detection: Repetition | None = None
    logprobs: int | None = None
    logprob_token_ids: list[Token] | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    echo: bool = False
    truncate_prompt_tokens: pydantic.PositiveInt | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str | None = None
    priority: int = 0

    def given(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Fields, name)}

    def has_only(self, *names: str) -> bool:
        """Tell whether no other field is given that could change the answer."""
        return self.given().keys() <= {"stream", *names}


@pydantic.with_config(_STRICT)
@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@pydantic.with_config(_STRICT)
@dataclass(frozen=True)
class Chat:
    """What only a chat request has, and its right answer: the model's tokens, and the message that they make."""

    body: dict[str, Any]  # its messages, tools and so on
    answer: list[Token]
    reasoning: str
    content: str
    calls: list[ToolCall]
    finish_reasons: list[str]  # any of which is right
    is_fine_point: bool = False

    def __post_init__(self) -> None:
        for name, kind in [("messages", list), ("chat_template_kwargs", dict), ("response_format", dict)]:
            if not isinstance(self.body.get(name, {}), kind):
                raise ValueError(f"the body's {name} is no {'list' if kind is list else 'object'}")


@pydantic.with_config(_STRICT)
@dataclass(frozen=True)
class Request:
    prompt: Prompt
    max_tokens: pydantic.PositiveInt
    fields: Fields = field(default_factory=Fields)
    wait_seconds: Seconds = 0  # before it is sent
    hang_up_after_tokens: int | None = None
    hang_up_after_seconds: Seconds | None = None  # whatever has come by then is not read
    chat: Chat | None = None  # `prompt` is then not sent: it is what the server has to make of the messages

    @property
    def context(self) -> list[int]:
        """The part of the prompt that the model is to see."""
        kept = self.fields.truncate_prompt_tokens or len(self.prompt)
        return self.prompt[:kept] if self.fields.truncation_side == "right" else self.prompt[-kept:]

    @property
    def hangs_up(self) -> bool:
        return self.hang_up_after_tokens is not None or self.hang_up_after_seconds is not None


Session = list[Request]  # one client sends these, each when the one before has ended


@pydantic.with_config(_STRICT)
@dataclass(frozen=True)
class Schedule:
    sessions: Annotated[list[Session], pydantic.Field(min_length=1)]
    clients: Annotated[int, pydantic.Field(ge=1, le=MOST_CLIENTS)] = 1  # each takes the next session when it is free

    @property
    def requests(self) -> list[Request]:
        return [request for session in self.sessions for request in session]

    def only(self, kept: list[Request]) -> "Schedule":
        ids = set(map(id, kept))
        sessions = [[request for request in session if id(request) in ids] for session in self.sessions]
        return replace(self, sessions=[session for session in sessions if session])

    def varied(self, number: int) -> "Schedule":
        """Return the same traffic with other first tokens and salts, so that no earlier send has cached its prompts."""

        def renewed(prompt: list[int]) -> list[int]:
            return [FILLERS[(prompt[0] + number) % len(FILLERS)], *prompt[1:]] if prompt[0] in FILLERS else prompt

        def vary(request: Request) -> Request:
            salt, more = request.fields.cache_salt, request.fields.more_prompts
            fields = replace(request.fields, cache_salt=salt and f"{salt}-{number}")
            fields = replace(fields, more_prompts=more and list(map(renewed, more)))
            return replace(request, prompt=renewed(request.prompt), fields=fields)

        return replace(self, sessions=[list(map(vary, session)) for session in self.sessions])


@pydantic.with_config(_STRICT)
@dataclass(frozen=True)
class SavedFailure:
    case: Annotated[str, pydantic.Field(pattern=r"^suites/\S+::\S+$")]  # that failed on this schedule
    found: str
    schedule: Schedule

    def parameter(self, name: str) -> str | None:
        """Return a parameter of the case, which is its `server` or its `aspect`."""
        found = re.search(rf"[\[-]{name}=(.*?)(-\w+=|\]$)", self.case)
        return found[1] if found else None

    def write(self, path: Path) -> None:
        """Write JSON with one request on each line, so that people can read it despite the prompts."""

        def line(request: Request) -> str:
            given = {name: value for name, value in asdict(request).items() if value is not None and name != "prompt"}
            return json.dumps(given | {"fields": request.fields.given(), "prompt": request.prompt})

        head = json.dumps({"schema": SCHEMA, "case": self.case, "found": self.found}, indent=1).removesuffix("\n}")
        sessions = ",\n".join("  [" + ",\n   ".join(map(line, session)) + "]" for session in self.schedule.sessions)
        replace_file(
            path, f'{head},\n "schedule": {{"clients": {self.schedule.clients}, "sessions": [\n{sessions}\n]}}}}\n'
        )

    @classmethod
    def read(cls, path: Path) -> "SavedFailure":
        try:
            data = parse_json(read_text(path, MOST_FILE_MIB), path)
        except ValueError as error:
            raise BadInput(f"{path} is not a saved failure of traffic, since it is not JSON: {error}") from None
        if not isinstance(data, dict) or "schedule" not in data:
            raise BadInput(f"{path} has no schedule: give a file from the folder traffic/ of a report")
        return validate(cls, data, path)
