"""Read a server's arguments from its log. vLLM prints those that differ from their defaults, as Python spells them."""

import ast
import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from tqconf.recipes.launch_files.context import FoundServer, refusal
from tqconf.recipes.launch_files.places import Word
from tqconf.report.model import OpenQuestion
from tqconf.servers.engines.vllm_flags import switch_off
from tqconf.text.redaction import TERMINAL_CODE
from tqconf.text.user_files import MIB, check_command_length, check_entries, encoding_of

MARK = "non-default args: {"
_VERSION = re.compile(r"(?:API server version |▀ +version |LLM engine \(v)(\d[\w.+-]*)")
_COLOUR = re.compile(TERMINAL_CODE)
_STRING_OR_OBJECT = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|<\w+\.(\w+): ([^<>]*)>|<[^<>]*>""")
_ONE_FLAG_FOR_EACH = ("middleware",)
_EMPTY_IS_NOT_THE_DEFAULT = ("splitting_ops", "cudagraph_capture_sizes")
_LIST_AS_JSON = ("allowed_origins", "allowed_methods", "allowed_headers")
_NO_VARIABLES = OpenQuestion(
    "A log does not show the server's environment variables.", "give the script or the file that starts the server"
)


def is_log(head: bytes) -> bool:
    """Tell by its start whether a file is a log with a server's arguments. A comment may quote such a line."""
    lines = head.decode(encoding_of(head[:256]), errors="replace").splitlines()
    return any(MARK in line and not re.match(r"\s*#|.*\b(grep|echo)\b.*non-default", line[:500]) for line in lines)


def _lines(head: bytes, rest: BinaryIO) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding_of(head[:256]))(errors="replace")
    pending = ""
    while head:
        *lines, pending = (pending[-MIB:] + decoder.decode(head)).split("\n")
        yield from lines
        head = rest.read(MIB)
    yield pending


def _value(node: ast.expr) -> Any:
    """Return a literal's value. A dataclass becomes a dict. Nothing is evaluated."""
    if isinstance(node, ast.Dict):
        return {str(_value(key)): _value(value) for key, value in zip(node.keys, node.values, strict=True) if key}
    if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
        return list(map(_value, node.elts))
    if isinstance(node, ast.Call) and node.args:  # as in PosixPath('/x')
        return _value(node.args[0])
    if isinstance(node, ast.Call):
        return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, (ast.Name, ast.Attribute)):  # as in torch.float16
        return node.id if isinstance(node, ast.Name) else node.attr
    return ast.literal_eval(node)


def _literal(found: re.Match[str]) -> str:
    """Return a string as it is, an enum as vLLM's flags spell it, and any other object as None.

    That is the name of <CUDAGraphMode.PIECEWISE: 1>, but the value of <DynamicShapesType.BACKED: 'backed'>.
    """
    string, name, value = found.groups()
    return string or (value if name and value.upper() == repr(name) else repr(name))


def _arguments(text: str, where: str) -> dict[str, Any]:
    check_command_length(len(text))

    try:
        return dict(_value(ast.parse(_STRING_OR_OBJECT.sub(_literal, text[: text.rfind("}") + 1]), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise refusal(f"{where}: the arguments are cut short or wrapped", "give the log as it was written") from None


def _was_set(field: str, value: Any) -> bool:
    return value is not None if field in _EMPTY_IS_NOT_THE_DEFAULT else value not in (None, [], {}, "")


def _as_given(value: Any) -> Any:
    """Drop the fields that a config object prints although they were never set."""
    if isinstance(value, dict):
        return {key: _as_given(item) for key, item in value.items() if _was_set(key, item)}
    return value


def _words(arguments: dict[str, Any]) -> Iterator[str]:
    if model := arguments.pop("model_tag", None):
        arguments["model"] = model
    for name, value in arguments.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif value is False:
            yield from filter(None, [switch_off(flag[2:])])
        elif isinstance(value, dict) or name in _LIST_AS_JSON:
            yield from (flag, json.dumps(_as_given(value), default=str))
        elif isinstance(value, list):
            items = [json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in value]
            for group in [[item] for item in items] if name in _ONE_FLAG_FOR_EACH else filter(None, [items]):
                yield from (flag, *group)
        elif value is not None:
            yield from (flag, str(value))


def read_log(head: bytes, rest: BinaryIO) -> list[FoundServer]:
    """Return a server for each different start in a log of any size, whose first bytes have been read."""
    found: dict[str, FoundServer] = {}
    versions: dict[str, None] = {}
    for number, line in enumerate(_lines(head, rest), 1):
        if "version" in line or "LLM engine" in line:
            versions |= dict.fromkeys(_VERSION.findall(_COLOUR.sub("", line[:1000])))
        if MARK not in line:
            continue
        if line.startswith("{"):  # Docker's own log files, and loggers that write JSON
            with suppress(ValueError, RecursionError, StopIteration):
                line = next(value for value in json.loads(line).values() if MARK in str(value))
        text = "{" + _COLOUR.sub("", str(line)).partition(MARK)[2].strip()
        where = f"line {number}"
        if text not in found:
            check_entries(len(found), "the log", "different starts", 200)
            found[text] = FoundServer([], [Word(word, where) for word in _words(_arguments(text, where))], where)
    for server in found.values():
        server.version = next(iter(versions)) if len(versions) == 1 else None
        server.questions.append(_NO_VARIABLES)
    return list(found.values())
