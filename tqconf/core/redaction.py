"""Keep credentials out of text that came from a subject, its log, a URL or a flag."""

import os
import re
from collections.abc import Mapping

HIDDEN = "***"
SHORTEST_SECRET = 8  # shorter values are switches and sizes, which would blank out numbers in a message

_WORD = r"(?:token|key|apikey|auth|pass|pat|credentials?)"
_SECRET_NAME = re.compile(rf"(^|[_-]){_WORD}$|secret|password|passwd|api[_-]key", re.IGNORECASE)
_SECRET_AFTER = re.compile(
    r"(?<=://)[^/\s]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]+"
    r"|\b(?:hf_|sk-|gh[pousr]_|github_pat_)[\w-]{16,}"
)
_NAMED_SECRET = re.compile(
    rf"""((?:[?&]{_WORD}|[?&]sig\w*|\b(?:api|hf|access|auth)[_-](?:key|token)|_TOKEN|_SECRET|password)"""
    r"""['"]?(?:=|: )\[?['"]?"""
    r"""|--(?:api[_-]key|hf[_-]token) +['"]?)(?!None\b)[^\s'"&,\]]+""",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
_remembered: set[str] = set()


def is_secret(name: str) -> bool:
    """Tell whether a setting holds a secret, as HF_TOKEN does and --max-num-batched-tokens does not."""
    return _SECRET_NAME.search(name) is not None


def remember(settings: Mapping[str, str]) -> None:
    """Hide the secrets among these variables or flags wherever they turn up later."""
    _remembered.update(value for name, value in settings.items() if is_secret(name) and len(value) >= SHORTEST_SECRET)


def redact(text: str) -> str:
    """Replace the secrets in a text by asterisks, and drop its terminal control codes."""
    remember(os.environ)
    text = _CONTROL.sub("", text)
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _NAMED_SECRET.sub(rf"\1{HIDDEN}", _SECRET_AFTER.sub(HIDDEN, text))


def redact_settings(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: HIDDEN if is_secret(name) else redact(value) for name, value in settings.items()}
