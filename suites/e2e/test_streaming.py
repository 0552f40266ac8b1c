"""Chat answers whose form does not depend on the model's skill. Several tokens in one step can break them."""

import json
from collections.abc import Callable
from typing import Any

import pytest

from tqconf.core.blame import blame_by_control
from tqconf.core.errors import Refused, Violation
from tqconf.e2e import text_prompts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.plugin.markers import needs, requirement
from tqconf.servers.client import Client, Message
from tqconf.servers.transport import Rejected
from tqconf.spec.needs import Need

pytestmark = needs(Need.REAL_MODEL)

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


def judge(served: ServerUnderTest, check: Callable[[Client], None]) -> None:
    """Run a check. A failure is the build's either way, but the control says whether TurboQuant has a part in it."""

    def passes(client: Client) -> bool:
        try:
            check(client)
        except Violation:
            return False
        return True

    try:
        check(served.http_client())
    except Rejected as rejection:
        raise Refused(str(rejection)) from None
    except Violation as violation:
        control = None if violation.symptom in ("crash", "hang") else served.boot_control()
        raise blame_by_control(violation, control_passes=passes(control.http_client()) if control else None) from None


def finished(client: Client, *, stream: bool, **options: Any) -> Message:
    message = client.chat(QUESTION, min(ROOM, (client.info().context or 4 * ROOM) // 4), stream=stream, **options)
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
def test_streamed_answer_equals_the_whole_one(served: ServerUnderTest) -> None:
    def check(client: Client) -> None:
        def answer(*, stream: bool) -> str:
            message = client.chat(f"Repeat this sentence: {text_prompts.SENTENCES[0]}", 32, stream=stream)
            return f"{message.reasoning.strip()} {message.text.strip()}".strip()

        whole, streamed = answer(stream=False), answer(stream=True)
        if streamed != whole:
            if answer(stream=False) != whole or answer(stream=True) == whole:
                raise Refused("the server does not answer the same twice, so a stream cannot be compared")
            raise Violation("stream-differs", f"streamed {streamed[:200]!r}, but whole {whole[:200]!r}")

    judge(served, check)


@requirement("E2E-16")
@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_has_all_its_arguments(served: ServerUnderTest, stream: bool) -> None:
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
def test_answer_fits_its_json_schema(served: ServerUnderTest, stream: bool) -> None:
    def check(client: Client) -> None:
        wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA, "strict": True}}
        assert_fits_schema(finished(client, stream=stream, response_format=wanted).text, "invalid-json", "the answer")

    judge(served, check)
