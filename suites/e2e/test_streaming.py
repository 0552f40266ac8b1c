"""Chat answers whose form does not depend on the model's skill. Several tokens in one step can break them."""

import json
from collections.abc import Callable
from typing import Any

import pytest

from tqconf.e2e import text_prompts
from tqconf.e2e.control_record import recorded
from tqconf.e2e.server_under_test import ServerUnderTest, passing
from tqconf.e2e.text import blame_unless_too_weak, looping
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Refused, Violation
from tqconf.plugin.markers import asks_control, needs, requirement
from tqconf.servers.client import Client, Message
from tqconf.servers.transport import Rejected
from tqconf.spec.needs import Need
from tqconf.text.output import excerpt

pytestmark = needs(Need.REAL_MODEL)

ROOM = 1024  # tokens, of which a reasoning model spends most on thought
MOST_JSON_CHARACTERS = 200  # five times the longest answer that fits the schema, for white space
QUESTION = "What is the weather in Paris, in celsius?"
FIELDS = {"city": ["Paris", "Seoul"], "unit": ["celsius", "fahrenheit"]}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "enum": values} for name, values in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA, "strict": True}}
TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Today's weather.", "parameters": SCHEMA},
}


class MaybeTooWeak(Violation):
    """An answer that a weak model, or its chat template, might give with any cache."""


def judge(served: ServerUnderTest, check: Callable[..., None], **options: bool) -> None:
    """Run a check. A broken answer is the build's either way, but the control says whether TurboQuant has a part."""
    passes = passing(lambda control: check(control, **options))

    try:
        check(served, **options)
    except Rejected as rejection:
        raise Refused(str(rejection)) from None
    except MaybeTooWeak as failure:
        raise blame_unless_too_weak(served, failure, passes) from None
    except Violation as violation:
        control_passes = None if violation.symptom in ("crash", "hang") else served.ask_control(passes)
        raise blame_by_control(violation, control_passes=control_passes) from None


def finished(client: Client, *, stream: bool, **options: Any) -> Message:
    """Return the answer. One that runs out of room is broken if it loops, or outgrows what its schema allows."""
    message = client.chat(QUESTION, min(ROOM, (client.info().context or 4 * ROOM) // 4), stream=stream, **options)
    if message.finish == "length":
        bounded = message.text if "response_format" in options else "".join(call[1] for call in message.calls.values())
        said = message.reasoning + message.text + "".join(call[1] for call in message.calls.values())
        broken = looping(said) or len(bounded) > MOST_JSON_CHARACTERS
        raise (Violation if broken else MaybeTooWeak)("endless-answer", f"the answer never ends: {excerpt(said)}")
    return message


def assert_fits_schema(text: str, symptom: str, what: str) -> None:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.keys() != FIELDS.keys() or any(found[k] not in FIELDS[k] for k in FIELDS):
        raise Violation(symptom, f"{what} does not fit its schema: {excerpt(text)}")


@recorded
def assert_stream_is_whole(server: ServerUnderTest) -> None:
    def answer(*, stream: bool) -> str:
        message = server.http_client().chat(f"Repeat this sentence: {text_prompts.SENTENCES[0]}", 32, stream=stream)
        return f"{message.reasoning.strip()} {message.text.strip()}".strip()

    whole, streamed = answer(stream=False), answer(stream=True)
    if not (whole or streamed):
        raise Inconclusive("both answers are empty, so there is nothing to compare")
    if streamed != whole:
        if answer(stream=False) != whole or answer(stream=True) == whole:
            raise Inconclusive("the server does not answer the same twice, so a stream cannot be compared")
        raise Violation("stream-differs", f"streamed {excerpt(streamed)}, but whole {excerpt(whole)}")


@recorded
def assert_calls_the_tool(server: ServerUnderTest, *, stream: bool) -> None:
    client = server.http_client()
    message = finished(client, stream=stream, tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
    if not message.calls:
        if not (stream and finished(client, stream=False, tools=[TOOL], tool_choice="required").calls):
            raise MaybeTooWeak("no-tool-call", "the server makes no tool call, though one is required")
        raise Violation("tool-call-damaged", "the stream has no tool call, though the whole answer has")
    for name, arguments in message.calls.values():
        assert_fits_schema(arguments if name == "get_weather" else name, "tool-call-damaged", "the tool call")


@recorded
def assert_answers_in_json(server: ServerUnderTest, *, stream: bool) -> None:
    message = finished(server.http_client(), stream=stream, response_format=JSON_FORMAT)
    assert_fits_schema(message.text, "invalid-json", "the answer")


@requirement("E2E-15")
@asks_control(lambda case: assert_stream_is_whole(case.control))
def test_streamed_answer_equals_the_whole_one(served: ServerUnderTest) -> None:
    judge(served, assert_stream_is_whole)


@requirement("E2E-16")
@pytest.mark.parametrize("stream", [False, True])
@asks_control(lambda case: assert_calls_the_tool(case.control, **case.parameters))
def test_tool_call_has_all_its_arguments(served: ServerUnderTest, stream: bool) -> None:
    """With `required`, the server holds the model to the schema."""
    judge(served, assert_calls_the_tool, stream=stream)


@requirement("E2E-17")
@pytest.mark.parametrize("stream", [False, True])
@asks_control(lambda case: assert_answers_in_json(case.control, **case.parameters))
def test_answer_fits_its_json_schema(served: ServerUnderTest, stream: bool) -> None:
    if Need.CHAT_ONLY in served.spec.features:  # Lucebox takes a schema without a word, and applies none
        first = served.http_client().chat("Say hello.", 1, stream=False, response_format=JSON_FORMAT).text
        if first[:1].isalpha():  # it comes from prefill, so no cache is to blame
            raise NotApplicable(f"the server ignores response_format: its very first token is {excerpt(first)}")

    judge(served, assert_answers_in_json, stream=stream)
