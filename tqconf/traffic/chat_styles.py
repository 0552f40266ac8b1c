"""The ways in which a turn of a chat is asked for and answered: prose, tool calls and JSON."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.pieces import THINK_END, UNFINISHED_TAG
from tqconf.canaries.scripts import decoy_for
from tqconf.canaries.tokenizer import encode
from tqconf.canaries.vocabulary import END_OF_TEXT, WORDS, text_of
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Request, ToolCall

_CHARACTERS = "éж東🙂✓글λ語"  # of two to four bytes, and no byte is in two of them
_TO_ESCAPE = ('"', "\\", "\n\t", "{")
_FORCEABLE = ('{"', "city", "cel", "sius", text_of(END_OF_TEXT), "search", "fore", '", "unit": "')


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = {
    "search": _object(query=_STRING, limit=_INTEGER),
    "forecast": _object(zip=_STRING, hourly={"type": "boolean"}, days={"type": "array", "items": _INTEGER}),
    "now": _object(),
}
PLACE = _object(city=_STRING, unit={"type": "string", "enum": ["celsius", "centigrade"]}, limit=_INTEGER)


class Unused:
    """What a session has not said yet. The canary goes on from a token in one way only, so none may come twice."""

    def __init__(self, random: Random) -> None:
        decoys = {decoy_for(*encode(text)) for text in _FORCEABLE}
        words = [word for word in random.sample(WORDS, 300) if word not in decoys]
        self._words = (word for word in words if word % WRONG_DRAFT_EVERY)
        self._misleading = (word for word in words if word % WRONG_DRAFT_EVERY == 0)
        self.characters = iter(random.sample(_CHARACTERS, len(_CHARACTERS)))
        self.digits = iter(random.sample(range(1, 10), 9))
        self.to_escape = iter(random.sample(_TO_ESCAPE, len(_TO_ESCAPE)))
        self.tools = iter(random.sample(["search", "forecast"], 2))

    def words(self, count: int) -> str:
        return text_of(*(next(self._words) for _ in range(count)))

    def thought(self) -> str:
        """Return the start of a reasoning. Drafters are wrong after its last word, so a verify step ends there."""
        return self.words(2) + next(self.characters) + text_of(next(self._misleading))

    def phrase(self, escapes: int = 0) -> str:
        """Return a text with no white space at its ends, which parsers may strip."""
        return (
            next(self.characters)
            + self.words(1)
            + "".join(next(self.to_escape) + self.words(1) for _ in range(escapes))
        )


@dataclass
class ChatTurn:
    """One answer, while a style chooses what it says and how it is asked for."""

    random: Random
    unused: Unused
    profile: Profile
    thought: str  # the start of its reasoning, if it has any
    further_words: int  # of its reasoning. They decide where its end and all that follows lie in a verify step.
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    gap: str = "\n\n"  # after the reasoning. A grammar may allow none.
    reasoning_end: str = THINK_END
    tools: dict[str, dict[str, Any]] = field(default_factory=lambda: dict(TOOLS))  # each one's schema
    strict: Collection[str] = ()  # tools
    forced: Sequence[str] = ()  # tokens that only a grammar makes the canary say
    options: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    then: Callable[[Request], Request] = lambda request: request


Style = Callable[[ChatTurn], None]


def prose(turn: ChatTurn) -> None:
    turn.content = turn.unused.phrase()


def prose_at_once(turn: ChatTurn, further_words: int) -> None:
    """One verify step may bring the last of the reasoning, its end, and the first of these words."""
    turn.content, turn.further_words = turn.unused.words(4), further_words


def prose_like_a_call(turn: ChatTurn) -> None:
    """A stream has to hold back what may become a tag, and to send it when it has not."""
    turn.content = f"{turn.unused.phrase()}{UNFINISHED_TAG}{turn.unused.words(1)}"


def prose_that_ends_like_a_call(turn: ChatTurn) -> None:
    turn.content = f"{turn.unused.phrase()}{UNFINISHED_TAG}"


def prose_with_tools_off(turn: ChatTurn) -> None:
    prose(turn)
    turn.options = {"tool_choice": "none"} if turn.profile.chat_format.calls else {}


def scored_prose(turn: ChatTurn) -> None:
    prose(turn)
    if "return_token_ids" in turn.profile.fields:  # a server that tells each token also scores each, drafted or not
        turn.options = {"logprobs": True, "top_logprobs": 1}


def changed(request: Request, **changes: Any) -> Request:
    assert request.chat
    return replace(request, chat=replace(request.chat, **changes))


def stopped_prose(turn: ChatTurn) -> None:
    shown, stop, rest = turn.unused.phrase(), turn.unused.words(1) + next(turn.unused.characters), turn.unused.words(2)
    turn.content, turn.fields = shown + stop + rest, {"stop": [stop]}
    turn.then = lambda request: changed(request, content=shown, answer=answer_of(request)[:-3])


def answer_of(request: Request) -> list[int]:
    assert request.chat
    return request.chat.answer


def _cut(request: Request, count: int, **changes: Any) -> Request:
    cut = changed(request, answer=answer_of(request)[:count], **{"finish_reasons": ["length"], **changes})
    return replace(cut, max_tokens=count)


def cut_short(turn: ChatTurn) -> None:
    """Run out of tokens after two words: within the reasoning, if there is any."""
    turn.content = turn.unused.words(4)
    turn.gap = ""
    kept = text_of(*encode(turn.thought or turn.content)[:2])
    reasoning, content = (kept, "") if turn.thought else ("", kept)
    turn.then = lambda request: _cut(request, 2, reasoning=reasoning, content=content)


def hidden_reasoning(turn: ChatTurn) -> None:
    prose(turn)
    if "return_token_ids" in turn.profile.fields:  # both are vLLM's own, and it hides the ids with the reasoning
        turn.options, turn.fields = {"include_reasoning": False}, {"return_token_ids": False}
        turn.then = lambda request: changed(request, reasoning="")


def json_answer(turn: ChatTurn) -> None:
    place = {"city": turn.unused.phrase(1), "unit": "celsius", "limit": next(turn.unused.digits)}
    turn.content, turn.gap = json.dumps(place, ensure_ascii=False), ""
    schema = {"name": "place", "schema": PLACE, "strict": True}
    turn.options = {"response_format": {"type": "json_schema", "json_schema": schema}}
    turn.forced = turn.random.sample(["city", "cel", "sius", text_of(END_OF_TEXT)], 2)


def json_against_its_will(turn: ChatTurn) -> None:
    """The grammar has to take over at the first token after the reasoning, wherever that lies in a verify step."""
    json_answer(turn)
    turn.forced = ['{"', *turn.forced]


def json_within_a_step(turn: ChatTurn) -> None:
    """The end of this reasoning is the first draft of a step."""
    json_against_its_will(turn)
    turn.further_words = 0


def any_json_object(turn: ChatTurn) -> None:
    json_answer(turn)
    turn.options, turn.forced = {"response_format": {"type": "json_object"}}, ['{"']


def call(turn: ChatTurn) -> None:
    unused, digits = turn.unused, turn.unused.digits
    if next(unused.tools) == "search":
        turn.calls = [ToolCall("search", {"query": unused.phrase(2), "limit": 10 * next(digits) + next(digits)})]
    else:  # a string that looks like a number has to stay a string
        turn.calls = [
            ToolCall("forecast", {"zip": str(next(digits)), "hourly": True, "days": [next(digits), next(digits)]})
        ]


def call_without_arguments(turn: ChatTurn) -> None:
    turn.calls = [ToolCall("now", {})]


def call_after_prose(turn: ChatTurn) -> None:
    call(turn)
    turn.content = turn.unused.words(turn.random.randint(1, 4))


def call_by_two(turn: ChatTurn) -> None:
    """Each answer of a request needs a parser of its own."""
    call(turn)
    if {"n", "top_k"} <= turn.profile.fields and turn.profile.at_once > 1:
        turn.fields = {"n": 2, "temperature": 0.6, "top_k": 1}


def two_calls(turn: ChatTurn) -> None:
    """A canary can only make the same call again and again, so `max_tokens` ends this answer."""
    call(turn)
    turn.calls *= 2
    turn.options = {"parallel_tool_calls": True}
    turn.then = lambda request: _cut(request, len(answer_of(request)) - 1, finish_reasons=["length", "tool_calls"])


def required_call(turn: ChatTurn) -> None:
    call(turn)
    turn.gap, turn.options = "", {"tool_choice": "required"}


def named_call(turn: ChatTurn) -> None:
    required_call(turn)
    name = turn.calls[0].name
    turn.forced = [text_of(encode(name)[0])]
    turn.options = {"tool_choice": {"type": "function", "function": {"name": name}}}
    turn.then = lambda request: changed(request, finish_reasons=["stop", "tool_calls"])


CALLS: list[Style] = [call_without_arguments, call_after_prose, call_by_two, two_calls]
FORCED_CALLS: list[Style] = [required_call, named_call]
PROSE: list[Style] = [prose_like_a_call, prose_with_tools_off, scored_prose, stopped_prose, cut_short, hidden_reasoning]
JSON: list[Style] = [json_answer, json_against_its_will, json_within_a_step, any_json_object]
AFTER_REASONING: list[Style] = [partial(prose_at_once, further_words=count) for count in range(4)]
# A grammar starts in one way after reasoning and in another without it. The other styles mostly reason.
REASONS: dict[Style, bool] = dict.fromkeys([*JSON, *AFTER_REASONING, named_call, hidden_reasoning], True)
REASONS |= dict.fromkeys([prose, json_answer, required_call], False)
