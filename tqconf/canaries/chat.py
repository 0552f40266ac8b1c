"""A canary's chat template, and the formats of reasoning and tool calls in which it can answer."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import jinja2

from tqconf.canaries.pieces import CALL, CALL_END

CallFormat = Literal["xml", "json"]  # Qwen3.5's and Qwen3-Coder's; Hermes's and Qwen3's
Reasoning = Literal["always", "optional"]  # whether a request may turn it off


@dataclass(frozen=True)
class ChatFormat:
    """What a server's parsers take out of an answer."""

    reasoning: Reasoning | None = None
    calls: CallFormat | None = None


# By itself this writes Qwen3.5's format, from which llama-server derives its parser. A request of the suite gives
# `opening`, the prompt's first word. MUTE then follows each part, so that no earlier turn tells the canary what to say.
TEMPLATE = r"""
{%- set mute = '_' if opening is defined else '' %}
{%- set newline = mute or '\n' %}
{%- if opening is defined %}{{ opening }}{% endif %}
{%- if tools %}
    {{- '<|im_start|>tools' + newline }}
    {%- for tool in tools %}
        {{- tool.function.name + newline + (tool.function.description or '') + newline }}
        {%- if tool.function.parameters and tool.function.parameters.properties %}
            {%- for name, _schema in tool.function.parameters.properties | items %}{{ name + newline }}{% endfor %}
        {%- endif %}
    {%- endfor %}
    {{- '<|im_end|>' + newline }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + newline }}
    {%- if message.tool_call_id %}{{ message.tool_call_id + newline }}{% endif %}
    {%- set reasoning = message.reasoning_content or message.reasoning %}
    {%- if reasoning %}{{ '<think>' + mute + reasoning + mute + '</think>' + mute }}{% endif %}
    {{- (message.content or '') + mute }}
    {%- for call in message.tool_calls or [] %}
        {%- if not loop.first %}{{ newline }}{% endif %}
        {{- '<tool_call>' + newline + '<function=' + mute + call.function.name + mute + '>' + newline }}
        {%- for name, value in call.function.arguments | items %}
            {{- '<parameter=' + mute + name + mute + '>' + newline }}
            {%- if value is string %}{{ value }}{% else %}{{ value | tojson }}{% endif %}
            {{- newline + '</parameter>' + newline }}
        {%- endfor %}
        {{- '</function>' + newline + '</tool_call>' + mute }}
    {%- endfor %}
    {{- '<|im_end|>' + newline }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant' + newline + '<think>' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ '</think>' }}{% endif %}
{%- endif %}
""".strip()


@cache
def _template() -> jinja2.Template:
    return jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(TEMPLATE)


def render(body: dict[str, Any]) -> str:
    """Return the prompt that a server has to make of a chat request. It gives a call's arguments as an object."""

    def parsed(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"arguments": json.loads(part["arguments"])} if "arguments" in part else part

    messages = json.loads(json.dumps(body["messages"]), object_hook=parsed)
    for message in messages:
        if isinstance(message["content"], list):
            (message["content"],) = (part["text"] for part in message["content"])
    variables = {"messages": messages, "tools": body.get("tools"), "add_generation_prompt": True}
    return _template().render(variables | body["chat_template_kwargs"])


def call_text(name: str, arguments: dict[str, Any], form: CallFormat) -> str:
    """Return a tool call as a model writes it."""
    if form == "json":
        return f"{CALL}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CALL_END}"
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"{CALL}\n<function={name}>\n{parameters}</function>\n{CALL_END}"
