"""Which of vLLM's tool and reasoning parsers a canary can answer for."""

from tqconf.canaries import Canary
from tqconf.canaries.chat import CallFormat, ChatFormat, Reasoning
from tqconf.servers.flags import Flags

TOOL_PARSER, REASONING_PARSER, AUTO_TOOLS = "--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice"
_CALLS: dict[str | None, CallFormat] = {
    "qwen3_coder": "xml",
    "qwen3_xml": "xml",
    "hermes": "json",
    "qwen3_json": "json",
}
_REASONING: dict[str | None, Reasoning] = {"qwen3": "optional", "nemotron_v3": "optional", "deepseek_r1": "always"}


def flags_for_parser(canary: Canary, flag: str, parser: str) -> list[str] | None:
    """Return the flags that serve a canary with this parser, or None if the canary cannot speak its format.

    `flag` is TOOL_PARSER or REASONING_PARSER.
    """
    if not canary.reads_text or parser not in (_CALLS if flag == TOOL_PARSER else _REASONING):
        return None
    return [flag, parser, AUTO_TOOLS] if flag == TOOL_PARSER else [flag, parser]


def chat_format_of(flags: Flags) -> ChatFormat:
    calls = _CALLS.get(flags.value(TOOL_PARSER)) if flags.switch(AUTO_TOOLS) else None
    return ChatFormat(_REASONING.get(flags.value(REASONING_PARSER)), calls)
