"""Read, check and replace the files that users write or keep."""

import codecs
import difflib
import os
import shutil
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import tomlkit
from tomlkit.exceptions import TOMLKitError

from tqconf.core.errors import BadInput

T = TypeVar("T")
MIB = 2**20
SCHEMA = 1  # of reports, expectations, floors and recipes alike


def encoding_of(start: bytes) -> str:
    """Tell a file's encoding from its first bytes. PowerShell saves as UTF-16, and some editors mark UTF-8."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for offset, name in enumerate(["utf-16-be", "utf-16-le"]):  # with no mark, every other byte of ASCII is zero
        if start[offset::2].count(0) > len(start) // 4 + start[1 - offset :: 2].count(0):
            return name
    return "utf-8-sig"


def read_text(path: Path, most_mib: int = 1) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_mib * MIB + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_mib * MIB:
        raise BadInput(f"{path} is larger than the limit of {most_mib} MiB")
    try:
        text = data.decode(encoding_of(data[:256]))
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text") from None
    if not text.strip():
        raise BadInput(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, path: Path) -> tomlkit.TOMLDocument:
    """Parse TOML into a document that keeps its comments through changes."""
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None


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


def validate(kind: type[T], data: Any, path: Path) -> T:
    """Check a file's schema number and contents, and return them as an instance of `kind`."""
    if isinstance(data, dict):
        data = dict(data)
        schema = data.pop(next((key for key in data if str(key).lower() == "schema"), None), SCHEMA)
        if str(schema) != str(SCHEMA):
            raise BadInput(f"{path} has schema {schema!r}, and this release reads {SCHEMA}: upgrade the suite")
    try:
        return pydantic.TypeAdapter(kind).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise BadInput(": ".join(filter(None, [str(path), where, cause]))) from None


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
