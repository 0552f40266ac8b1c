"""Sessions of an agent: chats that call tools, get their results, and end in prose or in JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from random import Random
from typing import Any

from tqconf.canaries.chat import call_text, render
from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.pieces import THINK, THINK_END, UNFINISHED_TAG
from tqconf.canaries.scripts import decoy_for, script
from tqconf.canaries.tokenizer import encode
from tqconf.canaries.vocabulary import END_OF_TEXT, FILLERS, MUTE, WORDS, text_of
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Chat, Fields, Request, Schedule, Session, ToolCall

_CHARACTERS = "éж東🙂✓글λ語"  # of two to four bytes, and no byte is in two of them
_TO_ESCAPE = ('"', "\\", "\n\t", "{")
_FORCEABLE = ('{"', "city", "cel", "sius", text_of(END_OF_TEXT), "search", "fore")
FAST_REPEATS = 4
SPARE_TOKENS = 4  # that an answer may have beyond the right ones, so that one which does not end is seen to go on


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = {
    "search": _object(query=_STRING, limit=_INTEGER),
    "forecast": _object(zip=_STRING, hourly={"type": "boolean"}, days={"type": "array", "items": _INTEGER}),
    "now": _object(),
}
_PLACE = _object(city=_STRING, unit={"type": "string", "enum": ["celsius", "centigrade"]}, limit=_INTEGER)


class _Unused:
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
class _Turn:
    """One answer, while a style chooses what it says and how it is asked for."""

    random: Random
    unused: _Unused
    profile: Profile
    thought: str  # the start of its reasoning, if it has any
    further_words: int  # of its reasoning. They decide where its end and all that follows lie in a verify step.
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    gap: str = "\n\n"  # after the reasoning. A grammar may allow none.
    forced: Sequence[str] = ()  # tokens that only a grammar makes the canary say
    options: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    then: Callable[[Request], Request] = lambda request: request


Style = Callable[[_Turn], None]


def prose(turn: _Turn) -> None:
    turn.content = turn.unused.phrase()


def prose_like_a_call(turn: _Turn) -> None:
    """A stream has to hold back what may become a tag, and to send it when it has not."""
    turn.content = f"{turn.unused.phrase()}{UNFINISHED_TAG}{turn.unused.words(1)}"


def prose_that_ends_like_a_call(turn: _Turn) -> None:
    turn.content = f"{turn.unused.phrase()}{UNFINISHED_TAG}"


def prose_with_tools_off(turn: _Turn) -> None:
    prose(turn)
    turn.options = {"tool_choice": "none"} if turn.profile.chat_format.calls else {}


def scored_prose(turn: _Turn) -> None:
    prose(turn)
    if "return_token_ids" in turn.profile.fields:  # a server that tells each token also scores each, drafted or not
        turn.options = {"logprobs": True, "top_logprobs": 1}


def _changed(request: Request, **changes: Any) -> Request:
    assert request.chat
    return replace(request, chat=replace(request.chat, **changes))


def stopped_prose(turn: _Turn) -> None:
    shown, stop, rest = turn.unused.phrase(), turn.unused.words(1) + next(turn.unused.characters), turn.unused.words(2)
    turn.content, turn.fields = shown + stop + rest, {"stop": [stop]}
    turn.then = lambda request: _changed(request, content=shown, answer=_answer_of(request)[:-3])


def _answer_of(request: Request) -> list[int]:
    assert request.chat
    return request.chat.answer


def _cut(request: Request, count: int, **changes: Any) -> Request:
    cut = _changed(request, answer=_answer_of(request)[:count], **{"finish_reasons": ["length"], **changes})
    return replace(cut, max_tokens=count)


def cut_short(turn: _Turn) -> None:
    """Run out of tokens after two words: within the reasoning, if there is any."""
    turn.content = turn.unused.words(4)
    turn.gap = ""
    kept = text_of(*encode(turn.thought or turn.content)[:2])
    reasoning, content = (kept, "") if turn.thought else ("", kept)
    turn.then = lambda request: _cut(request, 2, reasoning=reasoning, content=content)


def hidden_reasoning(turn: _Turn) -> None:
    prose(turn)
    if "return_token_ids" in turn.profile.fields:  # both are vLLM's own, and it hides the ids with the reasoning
        turn.options, turn.fields = {"include_reasoning": False}, {"return_token_ids": False}
        turn.then = lambda request: _changed(request, reasoning="")


def json_answer(turn: _Turn) -> None:
    place = {"city": turn.unused.phrase(1), "unit": "celsius", "limit": next(turn.unused.digits)}
    turn.content, turn.gap = json.dumps(place, ensure_ascii=False), ""
    schema = {"name": "place", "schema": _PLACE, "strict": True}
    turn.options = {"response_format": {"type": "json_schema", "json_schema": schema}}
    turn.forced = turn.random.sample(["city", "cel", "sius", text_of(END_OF_TEXT)], 2)


def json_against_its_will(turn: _Turn) -> None:
    """The grammar has to take over at the first token after the reasoning, wherever that lies in a verify step."""
    json_answer(turn)
    turn.forced = ['{"', *turn.forced]


def json_within_a_step(turn: _Turn) -> None:
    """The end of this reasoning is the first draft of a step."""
    json_against_its_will(turn)
    turn.further_words = 0


def any_json_object(turn: _Turn) -> None:
    json_answer(turn)
    turn.options, turn.forced = {"response_format": {"type": "json_object"}}, ['{"']


def call(turn: _Turn) -> None:
    unused, digits = turn.unused, turn.unused.digits
    if next(unused.tools) == "search":
        turn.calls = [ToolCall("search", {"query": unused.phrase(2), "limit": 10 * next(digits) + next(digits)})]
    else:  # a string that looks like a number has to stay a string
        turn.calls = [
            ToolCall("forecast", {"zip": str(next(digits)), "hourly": True, "days": [next(digits), next(digits)]})
        ]


def call_without_arguments(turn: _Turn) -> None:
    turn.calls = [ToolCall("now", {})]


def call_after_prose(turn: _Turn) -> None:
    call(turn)
    turn.content = turn.unused.words(turn.random.randint(1, 4))


def call_by_two(turn: _Turn) -> None:
    """Each answer of a request needs a parser of its own."""
    call(turn)
    if {"n", "top_k"} <= turn.profile.fields and turn.profile.at_once > 1:
        turn.fields = {"n": 2, "temperature": 0.6, "top_k": 1}


def two_calls(turn: _Turn) -> None:
    """A canary can only make the same call again and again, so `max_tokens` ends this answer."""
    call(turn)
    turn.calls *= 2
    turn.options = {"parallel_tool_calls": True}
    turn.then = lambda request: _cut(request, len(_answer_of(request)) - 1, finish_reasons=["length", "tool_calls"])


def required_call(turn: _Turn) -> None:
    call(turn)
    turn.gap, turn.options = "", {"tool_choice": "required"}


def named_call(turn: _Turn) -> None:
    required_call(turn)
    name = turn.calls[0].name
    turn.forced = [text_of(encode(name)[0])]
    turn.options = {"tool_choice": {"type": "function", "function": {"name": name}}}
    turn.then = lambda request: _changed(request, finish_reasons=["stop", "tool_calls"])


CALLS: list[Style] = [call_without_arguments, call_after_prose, call_by_two, two_calls]
FORCED_CALLS: list[Style] = [required_call, named_call]
PROSE: list[Style] = [prose_like_a_call, prose_with_tools_off, scored_prose, stopped_prose, cut_short, hidden_reasoning]
JSON: list[Style] = [json_answer, json_against_its_will, json_within_a_step, any_json_object]
# A grammar starts in one way after reasoning and in another without it. The other styles mostly reason.
_REASONS: dict[Style, bool] = dict.fromkeys([*JSON, named_call, hidden_reasoning], True)
_REASONS |= dict.fromkeys([prose, json_answer, required_call], False)


def _request(turn: _Turn, messages: list[dict[str, Any]], opening: int, *, stream: bool) -> Request:
    """Return the request for a turn. Its script joins the last message, and stays out of the turns that follow."""
    random, profile, form = turn.random, turn.profile, turn.profile.chat_format.calls
    reasoning = turn.thought and f"{turn.thought}{turn.unused.words(turn.further_words)}.\n"
    calls = "\n".join(call_text(one.name, one.arguments, form) for one in turn.calls if form)
    answer = [*encode((reasoning and reasoning + THINK_END + turn.gap) + turn.content + calls), END_OF_TEXT]
    (cue,), forced = encode(THINK if reasoning else THINK_END), encode(text_of(MUTE).join(turn.forced))[::2]
    shown = script(cue, answer[:-1] if len(turn.calls) > 1 else answer, known=encode(turn.thought), forced=forced)

    text = messages[-1]["content"] + text_of(MUTE) + shown
    last = messages[-1] | {"content": random.choice([text, [{"type": "text", "text": text}]])}
    variables = {"opening": text_of(opening), "enable_thinking": bool(reasoning)}
    body = turn.options | {"messages": [*messages[:-1], last], "chat_template_kwargs": variables}
    if form and "response_format" not in body:
        functions = ({"name": name, "description": "Looks", "parameters": schema} for name, schema in TOOLS.items())
        body["tools"] = [{"type": "function", "function": function} for function in functions]
    fields: dict[str, Any] = {
        "return_token_ids": random.random() < 0.6,
        "stream_interval": random.choice([None, None, 7]) if stream else None,
    }
    fields = {name: value for name, value in fields.items() if name in profile.fields} | turn.fields
    chat = Chat(body, answer, reasoning, turn.content, turn.calls, ["tool_calls" if calls else "stop"])
    return turn.then(
        Request(encode(render(body)), len(answer) + SPARE_TOKENS, Fields(stream=stream, **fields), chat=chat)
    )


def _messages_after(chat: Chat, unused: _Unused) -> list[dict[str, Any]]:
    """Return the right answer as an agent sends it back, and the tools' results or the user's next message."""
    answer: dict[str, Any] = {"role": "assistant", "content": chat.content or None}
    if chat.reasoning:  # engines differ in the name that they take
        answer |= dict.fromkeys(["reasoning", "reasoning_content"], chat.reasoning.strip())
    results = []
    for one in chat.calls:
        call_id = f"call-{unused.words(1).strip()}"
        function = {"name": one.name, "arguments": json.dumps(one.arguments)}
        answer.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": unused.words(3)})
    return [answer, *(results or [{"role": "user", "content": unused.words(3)}])]


def _thinks(style: Style, profile: Profile, random: Random) -> bool:
    if profile.chat_format.reasoning == "optional":
        return _REASONS.get(style, random.random() < 0.8)
    return profile.chat_format.reasoning == "always"


def session(profile: Profile, random: Random, turns: Sequence[tuple[Style, bool]]) -> Session:
    """Return one chat, from each turn's style and whether it is streamed.

    The start of each reasoning stands in the system message, so each answer needs the start of its prompt too.
    """
    unused, opening = _Unused(random), random.choice(FILLERS)
    thoughts = [unused.thought() if _thinks(style, profile, random) else "" for style, _ in turns]
    messages = [
        {"role": "system", "content": text_of(MUTE).join([unused.words(1), *thoughts])},
        {"role": "user", "content": unused.words(3)},
    ]
    requests = []
    for (style, stream), thought in zip(turns, thoughts, strict=True):
        style(turn := _Turn(random, unused, profile, thought, random.randint(0, 3)))
        requests.append(request := _request(turn, messages, opening, stream=stream))
        assert request.chat
        messages += _messages_after(request.chat, unused)
    return requests


def _chats(profile: Profile, random: Random) -> Iterator[list[tuple[Style, bool]]]:
    """Yield the turns of some chats. Each style of call is streamed once, and half of them also come whole."""
    middles = CALLS + FORCED_CALLS * profile.forces_calls if profile.chat_format.calls else [prose, scored_prose]
    waiting = [(style, True) for style in middles]
    waiting += [(style, False) for style in random.sample(middles, len(middles) // 2)]
    random.shuffle(waiting)
    ends = PROSE + JSON * ("structured_outputs" in profile.fields)
    for end, stream, calls in zip(random.sample(ends, len(ends)), cycle([True, True, False]), cycle([2, 1, 0, 0])):
        yield [*waiting[:calls], (end, stream)]
        del waiting[:calls]
    yield [(prose, True)]  # this stream begins within a character
    yield [(prose_that_ends_like_a_call, True)]


def agent_sessions(profile: Profile, seed: int) -> Schedule:
    """Return chats of up to three turns, in which each style comes once, or several times for a fast server."""
    random = Random(seed)
    sessions = []
    for _ in range(FAST_REPEATS if profile.is_fast else 1):
        for turns in _chats(profile, random):
            requests = session(profile, random, turns)
            sessions.append([one for one in requests if len(one.prompt) + one.max_tokens <= profile.longest])
    return Schedule(sessions, clients=profile.at_once)
