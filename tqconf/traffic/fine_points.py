"""Chats that ask for the fine points of vLLM's API. Older releases lack some, so they have an aspect of their own."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tqconf.canaries.chat import render
from tqconf.canaries.tokenizer import encode
from tqconf.traffic import chat_styles
from tqconf.traffic.chat_styles import PLACE, TOOLS, ChatTurn, Style, changed
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Request, ToolCall


def _with_properties(schema: dict[str, Any], **properties: dict[str, Any]) -> dict[str, Any]:
    return schema | {"properties": schema["properties"] | properties}


def effort_without_thinking(turn: ChatTurn) -> None:
    chat_styles.prose(turn)
    turn.options = {"reasoning_effort": turn.random.choice(["low", "high"])}


def earlier_reasoning(turn: ChatTurn) -> None:
    """Send an earlier answer's reasoning back under each of its two names."""
    chat_styles.prose(turn)
    words = turn.unused.words
    earlier = [
        {"role": "assistant", "content": words(1), name: words(2)} for name in ("reasoning", "reasoning_content")
    ]

    def with_a_past(request: Request) -> Request:
        assert request.chat
        first, last = request.chat.body["messages"]
        body = request.chat.body | {"messages": [first, *earlier, last]}
        return replace(changed(request, body=body), prompt=encode(render(body)))

    turn.then = with_a_past


def bounded_string(turn: ChatTurn) -> None:
    """Only the string's length ends it. Some grammar libraries drop that bound beside a pattern."""
    chat_styles.json_answer(turn)
    city = turn.unused.words(2)
    turn.content, turn.forced = json.dumps(json.loads(turn.content) | {"city": city}), ['", "unit": "']
    schema = _with_properties(PLACE, city={"type": "string", "pattern": "^[a-z ]+$", "maxLength": len(city)})
    turn.options["response_format"]["json_schema"]["schema"] = schema


def json_beside_tools(turn: ChatTurn) -> None:
    chat_styles.json_against_its_will(turn)
    turn.strict = ["search"]


def one_strict_tool(turn: ChatTurn) -> None:
    """The other tools are not strict, and this one's call is held to its schema all the same."""
    turn.calls = [ToolCall("search", {"query": "celsius", "limit": next(turn.unused.digits)})]
    turn.tools["search"] = _with_properties(TOOLS["search"], query={"type": "string", "enum": ["celsius"]})
    turn.strict, turn.forced = ["search"], ["sius"]


def argument_of_two_types(turn: ChatTurn) -> None:
    """A stream cannot open a string before it knows that the value is one."""
    limit = 10 * next(turn.unused.digits) + next(turn.unused.digits)
    turn.calls = [ToolCall("search", {"query": turn.unused.phrase(), "limit": limit})]
    turn.tools["search"] = _with_properties(TOOLS["search"], limit={"type": ["integer", "string"]})


def argument_with_white_space(turn: ChatTurn) -> None:
    """A file's text may begin with a space, and usually ends with a new line."""
    turn.calls = [ToolCall("search", {"query": f"{turn.unused.words(2)}.\n", "limit": next(turn.unused.digits)})]


def scored_call(turn: ChatTurn) -> None:
    """The tokens of markup have scores too, although no text is sent for them."""
    chat_styles.call(turn)
    turn.options, turn.fields = {"logprobs": True}, {"return_token_ids": False}


def calls_cut_short(turn: ChatTurn) -> None:
    """An agent has to learn that more was to come."""
    chat_styles.two_calls(turn)
    cut = turn.then
    turn.then = lambda request: changed(cut(request), finish_reasons=["length"])


def call_within_reasoning(turn: ChatTurn) -> None:
    """Qwen's models may begin a call without ending their reasoning first."""
    chat_styles.call(turn)
    turn.reasoning_end = turn.gap = ""


def required_call_within_reasoning(turn: ChatTurn) -> None:
    call_within_reasoning(turn)
    turn.options = {"tool_choice": "required"}


def fine_points(profile: Profile) -> Iterator[tuple[Style, bool]]:
    """Yield each style that suits the server's parsers, and whether its answer has reasoning."""
    reasoning = profile.chat_format.reasoning
    if reasoning != "always":
        yield from ((style, False) for style in (effort_without_thinking, earlier_reasoning, bounded_string))
        if profile.chat_format.calls:
            yield from ((style, False) for style in (argument_of_two_types, calls_cut_short))
        if profile.chat_format.calls == "xml":  # JSON has quotes around it
            yield argument_with_white_space, False
    if profile.chat_format.calls:
        yield scored_call, bool(reasoning)
    if profile.forces_calls:
        yield from ((style, bool(reasoning)) for style in (one_strict_tool, json_beside_tools))
        if reasoning == "optional":
            yield from ((style, True) for style in (call_within_reasoning, required_call_within_reasoning))
