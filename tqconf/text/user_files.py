"""Read, check and replace the files that users write or keep, within the limits that this module states."""

import difflib
import json
import math
import os
import re
import shutil
import string
import sys
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import tomlkit
import yaml
from charset_normalizer import CharsetMatch, from_bytes
from tomlkit.exceptions import TOMLKitError

from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import redact

T = TypeVar("T")
MIB = 2**20
SCHEMA = 1  # of reports, floors and recipes

MOST_MIB = 1  # of a file, unless its reader allows more
MOST_NESTING = 32  # the suite's own files have 5 levels
MOST_ENTRIES = 20_000  # values of YAML, words of a command, and lines or entries of TOML, whose parsers are slow
MOST_JSON_VALUES = 500_000  # a report has about 30 for each case
MOST_COMMAND_KIB = 128  # with its variables expanded; Linux allows no longer argument
# tomlkit takes quadratic time, and worse, for names that share their first parts. The suite writes no dotted keys.
MOST_NAME_PARTS = 3  # as in cases."id".fails
MOST_DOTTED_KEYS = 200
MOST_DOTTED_TABLES = 2_000
LONGEST_MESSAGE = 600

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
LEAST_ASCII_SHARE = 0.5  # of a file whose encoding is a guess; random bytes have 0.39

_TOML_TEXT = re.compile(r"""#.*|\"\"\"(?s:.*?)(?:"{3,5}|\Z)|'''(?s:.*?)(?:'{3,5}|\Z)|"[^"\n]*"?|'[^'\n]*'?""")


def _ascii_share(reading: CharsetMatch) -> float:
    text = str(reading)
    return sum(map(text.count, string.printable)) / max(len(text), 1)


def _best_reading(data: bytes) -> CharsetMatch | None:
    """Return the bytes as text, or None if they are no text. Of several readings, the one with most ASCII counts.

    The library's own ranking is made for prose. It takes a short UTF-8 script with an arrow in it for Windows-1252.
    """
    best = max(from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf), key=_ascii_share, default=None)
    return best if best and (best.bom or best.encoding == "utf_8" or _ascii_share(best) > LEAST_ASCII_SHARE) else None


def encoding_of(start: bytes) -> str:
    """Return a log's encoding, from its first bytes. They may end within a character, which must not rule out UTF-8."""
    reading = _best_reading(start)
    return reading.encoding if reading and reading.encoding.startswith("utf_16") else "utf-8-sig"


def read_text(path: Path, most_mib: int = MOST_MIB, *, may_be_empty: bool = False) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_mib * MIB + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    return "" if may_be_empty and not data.strip() else decoded(data, path, most_mib)


def decoded(data: bytes, path: Path, most_mib: int = MOST_MIB) -> str:
    """Return the text of a file's bytes, with plain newlines."""
    if len(data) > most_mib * MIB:
        raise BadInput(f"{path} is larger than the limit of {most_mib} MiB")
    reading = _best_reading(data)
    if reading is None:
        raise BadInput(f"{path} is not a text file, or its encoding is unknown: save it as UTF-8")
    text = str(reading)
    if not text.strip():
        raise BadInput(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def one_line(message: str) -> str:
    """Make a message that quotes a user's file fit to show: redacted, on one line, and without the middle if long."""
    if len(message) > MIB // 16:  # too long to redact at once, so it ends after a whole word
        message = message[: MIB // 16].rpartition(" ")[0] + " ..."
    line = " ".join(redact(message).split())
    half = LONGEST_MESSAGE // 2
    return line if len(line) <= LONGEST_MESSAGE else f"{line[:half]} ... {line[-half:]}"


def check_entries(count: int, what: Path | str, unit: str, most: int = MOST_ENTRIES) -> None:
    if count > most:
        raise BadInput(f"{what} has more than the limit of {most:,} {unit}")


def check_command_length(characters: int, what: str = "the command") -> None:
    if characters > MOST_COMMAND_KIB * 2**10:
        raise BadInput(f"{what} is longer than the limit of {MOST_COMMAND_KIB} KiB")


def _check_nesting(depth: int, what: Path | str) -> None:
    if depth > MOST_NESTING:
        raise BadInput(f"{what} is nested deeper than the limit of {MOST_NESTING} levels")


def _check_tree(data: Any, what: Path | str, most_values: int, most_characters: int) -> None:
    """Check parsed data as its readers will meet it, with each alias of YAML in full."""
    pending = [(data, 1)]
    values = characters = 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, str):
            characters += len(value)
            check_entries(characters, what, "characters, with its aliases expanded", most_characters)
        elif isinstance(value, (dict, list)):
            _check_nesting(depth, what)
            values += len(value)
            check_entries(values, what, "values", most_values)
            children = [*value, *value.values()] if isinstance(value, dict) else value
            pending += [(child, depth + 1) for child in children]


def parse_json(text: str, what: Path | str) -> Any:
    """Parse JSON. Raise BadInput if it is past a limit, and ValueError if it is not JSON."""
    try:
        data = json.loads(text)
    except RecursionError:
        _check_nesting(sys.getrecursionlimit(), what)
        raise
    _check_tree(data, what, MOST_JSON_VALUES, len(text))
    return data


class _Loader(yaml.BaseLoader):
    """Keeps every value as it is spelt, and refuses a key that would silently replace an earlier one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"the key {key.value!r} is already at line {lines[key.value]}: keep one of the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, path: Path) -> Any:
    """Parse one document of YAML. Every value stays as it is spelt."""
    documents = [document for document in parse_yaml_documents(text, path) if document != ""]
    if len(documents) > 1:
        raise BadInput(f"{path} has {len(documents)} YAML documents, where one should be")
    return documents[0] if documents else None


def parse_yaml_documents(text: str, path: Path) -> list[Any]:
    try:
        depth = values = 0
        for event in yaml.parse(text, yaml.BaseLoader):  # unlike `load`, this does not recurse
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if isinstance(event, yaml.NodeEvent):
                values += 1
            _check_nesting(depth, path)
            check_entries(values, path, "values")
        data = list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:  # its own text quotes a cut of the line, which may hold part of a key
        cause = ", ".join(filter(None, [error.context, error.problem]))
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if (mark := error.problem_mark) else ""
        raise BadInput(one_line(f"{path} is not valid YAML{place}: {cause}")) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two for an escape that is no character
        raise BadInput(one_line(f"{path} is not valid YAML: {error}")) from None
    _check_tree(data, path, MOST_ENTRIES, MOST_MIB * MIB)
    return data


def _check_dotted_names(outline: str, path: Path) -> None:
    keys = [key for key in re.findall(r"(?<![^\n{,])[^\n{,=]*=", outline) if "." in key]
    tables = re.findall(r"(?m)^[ \t]*\[.*\..*", outline)
    for name in [*keys, *tables]:
        check_entries(name.count(".") + 1, f"{path} has a dotted name that", "parts", MOST_NAME_PARTS)
    check_entries(len(keys), path, "dotted keys", MOST_DOTTED_KEYS)
    check_entries(len(tables), path, "dotted table names", MOST_DOTTED_TABLES)


def parse_toml(text: str, path: Path) -> tomlkit.TOMLDocument:
    """Parse TOML into a document that keeps its comments through changes."""
    check_entries(text.count("\n"), path, "lines")
    outline = _TOML_TEXT.sub("", text.replace("\\\\", "").replace('\\"', ""))  # without strings and comments
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", outline))
    _check_nesting(max(depths, default=0), path)
    check_entries(sum(map(outline.count, "=,[")), path, "entries")
    _check_dotted_names(outline, path)
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        raise BadInput(one_line(f"{path} is not valid TOML: {error}")) from None


def spelled(table: Any, key: str) -> str:
    """Return the key as the table spells it, in whichever letter case."""
    return next((str(name) for name in table if name.lower() == key.lower()), key)


class Section(pydantic.BaseModel):
    """A mapping that people edit. Its keys may have any letter case, and an unknown one is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("expected keys with values")
        lowered = {str(key).lower(): value for key, value in data.items()}
        if len(lowered) < len(data):
            raise ValueError("a key appears twice, in different letter case")
        for key in lowered:
            if key not in cls.model_fields:
                choices = difflib.get_close_matches(key, cls.model_fields, 1) or list(cls.model_fields)
                raise ValueError(f"unknown key {key!r}; did you mean {' or '.join(choices)}?")
        return lowered


def validate(kind: type[T], data: Any, path: Path, newest_schema: int = SCHEMA) -> T:
    """Check a file's schema number and contents, and return them as an instance of `kind`."""
    if isinstance(data, dict):
        data = dict(data)
        schema = data.pop(next((key for key in data if str(key).lower() == "schema"), None), SCHEMA)
        if str(schema) not in map(str, range(1, newest_schema + 1)):
            message = f"{path} has schema {schema!r}, and this release reads up to {newest_schema}: upgrade the suite"
            raise BadInput(one_line(message))
    try:
        return pydantic.TypeAdapter(kind).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        where = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise BadInput(one_line(": ".join(filter(None, [str(path), where, cause])))) from None


def replace_file(path: Path, content: str) -> None:
    """Write a file in one step, so that a reader never finds half of it and a failure leaves the old one."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(content, encoding="utf-8", errors="replace")
            if path.is_file():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
