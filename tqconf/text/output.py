"""The one way out for text. Whatever is printed, written or cut short passes through here, and loses its secrets."""

import sys
from dataclasses import fields, is_dataclass, replace
from typing import Any, TextIO, TypeVar, cast

from tqconf.text.redaction import redact

T = TypeVar("T")


def redacted(value: T) -> T:
    """Return a copy of a text, or of a structure of texts, without secrets. Do this before any escaping."""
    copy: Any = value
    if isinstance(value, str):
        copy = redact(value)
    elif isinstance(value, (list, tuple)):
        copy = type(value)(map(redacted, value))
    elif isinstance(value, dict):
        copy = {redacted(key): redacted(item) for key, item in value.items()}
    elif is_dataclass(value) and not isinstance(value, type):
        copy = replace(value, **{field.name: redacted(getattr(value, field.name)) for field in fields(value)})
    return cast(T, copy)


def excerpt(text: str, length: int = 200, start: int = 0) -> str:
    """Quote a part of a subject's text. Secrets go first, since half of one would no longer be recognised."""
    return repr(redact(text)[start : start + length])


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text, keep_colours=True))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def redact_terminal() -> None:
    """From here on, remove secrets from all that this process prints."""
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _RedactingStream):
            setattr(sys, name, _RedactingStream(stream))
