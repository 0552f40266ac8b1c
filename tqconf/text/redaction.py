"""Keep credentials out of text that came from a subject, its log, a URL or a flag.

A secret is known by its name or its form, or because `remember` was given it. Any variable may be one, unless its value
is known to be harmless.
"""

import json
import os
import re
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from tqconf.text.harmless import is_harmless, is_made_of, is_ordinary, pieces, random_parts
from tqconf.text.secret_patterns import HEAD, find_secrets, is_secret
from tqconf.text.tuning import is_tuning

HIDDEN = "***"
SHORTEST_SECRET = 6  # remembering a shorter value, or a common word, would blank out parts of every message
_COMMON_WORD = re.compile(r"[a-z]{,7}|\d{,7}")
_SWITCH = re.compile(r"[01]|[Tt]rue|[Ff]alse")  # no secret under any name, as in VLLM_USE_PER_TOKEN=1
_FLAGS = re.compile(r"(?:^|\s)--?[a-z]")
_ASSIGNMENT = re.compile(r"([A-Z][A-Z\d]*_[A-Z\d_]+)=(.+)", re.DOTALL)

TERMINAL_CODE = r"\x1b\[[0-9;?]*[A-Za-z]"  # sets a colour, or moves the cursor
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(rf"{TERMINAL_CODE}|[\x00-\x08\x0b-\x1f\x7f]")


def _spellings(secret: str) -> set[str]:
    return {secret, json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")}


def _with_its_parts(secret: str) -> set[str]:
    """Return the spellings of a secret, and of what may turn up alone: the end of "user:password" or of "Bearer x"."""
    parts = {secret, secret.partition(":")[2], secret.rpartition(" ")[2], *secret.splitlines(), *random_parts(secret)}
    return {spelling for part in parts for spelling in _spellings(part)} - {"", "Bearer", "Basic"}


def secrets_in(text: str) -> set[str]:
    """Return the secrets that a text gives away by their names or their forms."""
    return {part for start, end in find_secrets(text) for part in _with_its_parts(text[start:end])}


def hide(text: str, secrets: Iterable[str]) -> str:
    """Replace these values by asterisks. One that could be a part of a word, or of an address, must stand alone."""
    for secret in sorted((secret for secret in secrets if secret in text), key=len, reverse=True):
        if len(secret) < SHORTEST_SECRET or (secret.islower() and secret.isalpha()) or "://" in secret:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_]{'|/' * ('://' in secret)})", HIDDEN, text)
        else:
            text = text.replace(secret, HIDDEN)
    return text


@dataclass
class _Memory:
    secrets: set[str] = field(default_factory=set)
    variables: set[tuple[str, str]] = field(default_factory=set)  # those that are not known to be harmless
    # A report shows the model and the flags. So a variable that only holds a part of those is no secret either.
    words_of_flags: set[str] = field(default_factory=set)
    words_of_models: set[str] = field(default_factory=set)
    _hidden: tuple[set[str], dict[str, set[str]]] | None = None

    def add(self, name: str, value: str) -> None:
        self._hidden = None
        if not is_secret(name) and (assignment := _ASSIGNMENT.fullmatch(value)):  # as in an array of docker's options
            name, value = assignment.groups()
        if is_secret(name):
            self.secrets |= _with_its_parts(value)
            return
        self.secrets |= secrets_in(value)
        if name == "model":
            self.words_of_models.update(pieces(value))
        if name == "model" or name.startswith("-"):
            self.words_of_flags.update(pieces(f"{name} {value}"))
        elif name != "launch" and not _FLAGS.search(value) and not is_harmless(name, value):
            self.variables.add((name, value))

    def hidden(self) -> tuple[set[str], dict[str, set[str]]]:
        """Return the values to hide anywhere, and the variables to hide beside their names with their values' heads."""
        if self._hidden is None:
            values, heads = set(self.secrets), dict[str, set[str]]()
            for name, value in self.variables:
                random = [part for part in random_parts(value) if part.lower() not in self.words_of_models]
                if random or not is_made_of(value, self.words_of_flags):
                    heads.setdefault(name, set()).add(value[:HEAD])
                    if not (value.startswith("/") and os.path.exists(value.partition(":")[0])):
                        values.update(random, () if is_ordinary(value) else _spellings(value))
            distinct = {
                value for value in values if len(value) >= SHORTEST_SECRET and not _COMMON_WORD.fullmatch(value)
            }
            self._hidden = distinct, heads
        return self._hidden


_memory = _Memory()
_lock = threading.RLock()  # other threads redact the logs of servers


def remember(settings: Mapping[str, str]) -> None:
    """Hide the secrets among these variables or flags, and inside their values, wherever they turn up later.

    The names "model" and "launch" stand for a server's model and for the command before it.
    """
    with _lock:
        for name, value in settings.items():
            _memory.add(name, value)


def redact(text: str, *, keep_colours: bool = False) -> str:
    """Replace the secrets in a text by asterisks, and drop its terminal control codes.

    With `keep_colours`, a text that has no secret and no other control code stays as it is.
    """
    with _lock:
        values, variables = _memory.hidden()
    plain = hide(_CONTROL.sub("", text), values)
    parts: list[str] = []
    done = 0
    for start, end in sorted(find_secrets(plain, variables)):
        if start > done or not parts:
            parts += [plain[done:start], HIDDEN]
        done = max(done, end)
    hidden = "".join([*parts, plain[done:]])
    return text if keep_colours and hidden == _COLOUR.sub("", text).replace("\r", "") else hidden


def redact_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return these variables with only the values that are known to be harmless."""

    def can_be_shown(name: str, value: str) -> bool:
        return bool(_SWITCH.fullmatch(value)) if is_secret(name) else is_harmless(name, value)

    return {name: redact(value) if can_be_shown(name, value) else HIDDEN for name, value in settings.items()}


def _remember_the_environment() -> None:
    """No report lists a variable that tunes nothing. It may name a branch or a job, so only a random value counts."""
    for name, value in os.environ.items():
        if is_tuning(name) or is_secret(name) or random_parts(value) or secrets_in(value):
            remember({name: value})


_remember_the_environment()
