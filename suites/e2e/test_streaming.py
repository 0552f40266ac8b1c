"""Chat answers whose form does not depend on the model's skill. Several tokens in one step can break them."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from tqconf.catalog import requirement
from tqconf.checks.copying import NOT_TURBOQUANT
from tqconf.outcomes import Refused, Violation
from tqconf.serving import prose
from tqconf.serving.client import Client, Message
from tqconf.serving.served import Served
from tqconf.serving.transport import Rejected

pytestmark = pytest.mark.needs("text")

ROOM = 1024  # tokens, of which a reasoning model spends most on thought
QUESTION = "What is the weather in Paris, in celsius?"
FIELDS = {"city": ["Paris", "Seoul"], "unit": ["celsius", "fahrenheit"]}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "enum": values} for name, values in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Today's weather.", "parameters": SCHEMA},
}


def judge(served: Served, check: Callable[[Client], None]) -> None:
    """A failure is the build's either way, but the control says whether TurboQuant has a part in it."""
    try:
        check(served.client)
    except Rejected as rejection:
        raise Refused(str(rejection)) from None
    except Violation as violation:
        if violation.symptom not in ("crash", "hang") and (control := served.control):
            try:
                check(control.client)
            except Violation:
                symptom, hint = NOT_TURBOQUANT
                raise replace(violation, symptom=symptom, message=f"{violation.message}; {hint}") from None
        raise


def finished(client: Client, *, stream: bool, **options: Any) -> Message:
    message = client.chat(QUESTION, min(ROOM, (client.facts.context or 4 * ROOM) // 4), stream=stream, **options)
    if message.finish == "length":
        raise Refused("the model did not finish its answer")
    return message


def assert_fits_schema(text: str, symptom: str, what: str) -> None:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.keys() != FIELDS.keys() or any(found[k] not in FIELDS[k] for k in FIELDS):
        raise Violation(symptom, f"{what} does not fit its schema: {text[:200]!r}")


@requirement("E2E-15")
def test_streamed_answer_equals_the_whole_one(served: Served) -> None:
    def check(client: Client) -> None:
        def answer(*, stream: bool) -> str:
            message = client.chat(f"Repeat this sentence: {prose.SENTENCES[0]}", 32, stream=stream)
            return f"{message.reasoning.strip()} {message.text.strip()}".strip()

        whole, streamed = answer(stream=False), answer(stream=True)
        if streamed != whole:
            if answer(stream=False) != whole or answer(stream=True) == whole:
                raise Refused("the server does not answer the same twice, so a stream cannot be compared")
            raise Violation("stream-differs", f"streamed {streamed[:200]!r}, but whole {whole[:200]!r}")

    judge(served, check)


@requirement("E2E-16")
@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_has_all_its_arguments(served: Served, stream: bool) -> None:
    """With `required`, the server holds the model to the schema."""

    def check(client: Client) -> None:
        message = finished(client, stream=stream, tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
        if not message.calls:
            if not (stream and finished(client, stream=False, tools=[TOOL], tool_choice="required").calls):
                raise Refused("the server makes no tool calls with this model's template")
            raise Violation("tool-call-damaged", "the stream has no tool call, though the whole answer has")
        for name, arguments in message.calls.values():
            assert_fits_schema(arguments if name == "get_weather" else name, "tool-call-damaged", "the tool call")

    judge(served, check)


@requirement("E2E-17")
@pytest.mark.parametrize("stream", [False, True])
def test_answer_fits_its_json_schema(served: Served, stream: bool) -> None:
    def check(client: Client) -> None:
        wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA, "strict": True}}
        assert_fits_schema(finished(client, stream=stream, response_format=wanted).text, "invalid-json", "the answer")

    judge(served, check)
