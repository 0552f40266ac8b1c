"""The text of a canary's tokens that are longer than a byte and are no words. Changing them takes a new version.

A canary can say each token only once in an answer, since it always goes on from a token in the same way. So markup that
comes twice, such as `<parameter=`, is cut differently each time. As with a real tokenizer, most cuts lie inside a tag.
"""

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"
UNFINISHED_TAG = "<tool"

_PROSE = (".\n", "\n\n", "\n\t", UNFINISHED_TAG)
_NAMES = ("search", "query", "fore", "cast", "zip", "now", "true", "city", "cel", "sius")
_XML = (
    *("\n<func", "tion=", ">\n<param", "eter=", ">\n", "\n</param", "\n</parameter>\n</", ">\n</", "function>\n"),
    *("eter>\n", "<parameter=li", "mit>\n", "<parameter=h", "ourly>\n", "\n</parameter>\n<parameter=d", "ays>\n"),
)
_JSON = (
    *('\n{"', "name", '": "', '", "argu', 'ments": {"', 'ments": {', 'query": "', 'zip": "', '": ', "}\n", '{"'),
    *('", "limit', '", "hourly', ', "days": [', '", "unit": "', '\\"', "\\\\", "\\n\\t"),
)
TEXTS = (TURN_START, TURN_END, THINK, THINK_END, CALL, CALL_END, *_PROSE, *_NAMES, *_XML, *_JSON)
