"""Keep credentials out of text that came from a subject, its log, a URL or a flag.

A secret is known by its name (`HF_TOKEN=...`), by its form (`hf_...`), or because `remember` was given it. All output
comes through here, so each pattern starts at the edge of a word or at a fixed string, and takes linear time.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

HIDDEN = "***"
SHORTEST_SECRET = 6  # remembering a shorter value, or a common word, would blank out parts of every message
_COMMON_WORD = re.compile(r"[a-z]{,7}|\d{,7}")

# These two match a name in lower case, with its words joined by underscores.
_ALWAYS_SECRET = re.compile(
    r"(secret|password|passwd|passphrase|credentials?|authorization|cookie)$|secret_key|access_key|api_?keys?$"
    r"|(hf|hub|access|auth|api|refresh|session|bearer|id)_token$|(private|license)_key$"
)
_SECRET_AS_A_SETTING = re.compile(r"(^|_)(token|key|auth|pass|pat|sig|signature)(_?\d+)?$")

_QUOTE = r"""\\{0,7}["']"""  # it is escaped in JSON that stands inside a JSON string
_NAME = re.compile(
    rf"(?<![\w.-])(?<!//)(?P<name>(?=[\w.-]*?(?:token|key|secret|pass|pat|auth|credential|cookie|sig))[\w.-]+)"
    rf"(?:(?:{_QUOTE})?,?\s+(?:{_QUOTE})?value(?:{_QUOTE})?: +"  # a variable of a Kubernetes pod
    rf"|(?:{_QUOTE}\]?)?(?:=(?!=)| += +|:(?!:)[ \t]*)"
    rf"|(?P<comma>{_QUOTE}, *)|(?P<space>(?:\s|\\\n)+(?![\s-])))",
    re.IGNORECASE | re.ASCII,
)
_VALUE = re.compile(
    rf"""(?:b|\w+\()?(?P<quote>{_QUOTE})(?P<quoted>(?:(?!(?P=quote))(?:\\{{1,7}}[^\n]|[^\n]))*)(?P=quote)?"""
    r"""|(?P<bare>(?:[^\s"'\\&,;)\]}]|[&,;](?![\s"']|[\w-]+=|$))+)"""
)
_LIST_START = re.compile(r"[\[(](?:\s|\\+n)*|\n *- ")
_NEXT_IN_LIST = re.compile(r",(?:\s|\\+n)*|\n *- ")
_NEXT_ARGUMENT = re.compile(rf"(?:[ \t]|\\\n)+(?![\s|&<>#(-]|\d>)|, *(?={_QUOTE}[^-])")
_NO_VALUE = re.compile(r"None|null|[Tt]rue|[Ff]alse|\*+|\$\{?[A-Z_]+\}?|-.*|tl\.\w+|\{|")
_LIKE_A_CREDENTIAL = re.compile(r"(?=.*[A-Za-z])(?=.*(?:\d|[A-Z]{2}|[a-z]-[a-z]))[\w.+/=~-]{5,}")

_BY_FORM = re.compile(
    r"://(?P<login>[^/\s\"]+(?=@)|[^/\s:@\"]+:(?!\d+/)[^\s:@\"]+(?=@))"
    r"|\bBearer +(?P<bearer>[\w.~+/=-]+)"
    rf"|(?i:authorization|cookie)(?:{_QUOTE})?[:=] *(?P<header>[^\s\"'\\*](?:=\\*\"\w[^\"\n]*\"|[^\"'\\\n])*)"
    r"|PRIVATE KEY-----(?:\s|\\+n)+(?P<pem>[\w+/=\s\\]+)"
    r"|(?<![\w-])(?P<prefixed>(?:hf_[A-Za-z0-9]{16}|(?:sk-|gh[pousr]_|github_pat_|glpat-|nvapi-|AKIA|eyJ)[\w-]{16})[\w.-]*)"
)
TERMINAL_CODE = r"\x1b\[[0-9;?]*[A-Za-z]"  # sets a colour, or moves the cursor
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(rf"{TERMINAL_CODE}|[\x00-\x08\x0b-\x1f\x7f]")

_remembered: set[str] = set()


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[.-]", "_", name).lower()


def is_secret(name: str) -> bool:
    """Tell whether a setting holds a secret, as HF_TOKEN does and --max-num-batched-tokens does not."""
    words = _words(name)
    return bool(_ALWAYS_SECRET.search(words) or _SECRET_AS_A_SETTING.search(words))


def _values_after(name: re.Match[str]) -> Iterator[tuple[int, int]]:
    """Yield the place of each value that a name has: one, those of a list, or the arguments of --api-key."""
    text, at = name.string, name.end()
    separator = _NEXT_ARGUMENT if re.fullmatch(r"--api[_-]keys?", name["name"]) else None
    if opening := _LIST_START.match(text, at):
        separator, at = _NEXT_IN_LIST, opening.end()
    while value := _VALUE.match(text, at):
        yield value.span("quoted" if value["quote"] else "bare")
        if not (gap := separator and separator.match(text, value.end())):
            return
        at = gap.end()


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    at = 0
    while found := _NAME.search(text, at):
        name = found["name"]
        at = found.end("name")
        before = text[max(found.start() - 12, 0) : found.start()]
        is_flag = name.startswith("-")
        is_pair = found["comma"] and re.search(rf"\(b?{_QUOTE}$", before)  # as in a list of headers
        is_prose = (found["comma"] or found["space"]) and not (is_flag or is_pair)
        if not is_secret(name) or is_prose or found[0] == "PASS: ":
            continue
        # `MY_KEY`, `--my-key` and `?key` are settings, while `key` may be any variable in a traceback.
        is_setting = is_flag or name.isupper() or before.endswith(("?", "&"))
        certain = is_setting or _ALWAYS_SECRET.search(_words(name))
        for start, end in _values_after(found):
            value = text[start:end]
            if not _NO_VALUE.fullmatch(value) and (certain or _LIKE_A_CREDENTIAL.fullmatch(value)):
                at = end
                yield start, end


def _secrets(text: str) -> list[tuple[int, int]]:
    """Return the places of the secrets that their name or their form gives away."""
    return [*_named_secrets(text), *(found.span(str(found.lastgroup)) for found in _BY_FORM.finditer(text))]


def remember(settings: Mapping[str, str]) -> None:
    """Hide the secrets among these variables or flags, and inside their values, wherever they turn up later."""
    for name, value in settings.items():
        secrets = [value] if is_secret(name) else [value[start:end] for start, end in _secrets(value)]
        for secret in secrets:
            if len(secret) >= SHORTEST_SECRET and not _COMMON_WORD.fullmatch(secret):
                _remembered.update([secret, json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")])


def redact(text: str, *, keep_colours: bool = False) -> str:
    """Replace the secrets in a text by asterisks, and drop its terminal control codes.

    With `keep_colours`, a text that has no secret and no other control code stays as it is.
    """
    plain = _CONTROL.sub("", text)
    for secret in sorted(_remembered, key=len, reverse=True):
        plain = plain.replace(secret, HIDDEN)
    parts: list[str] = []
    done = 0
    for start, end in sorted(_secrets(plain)):
        if start > done or not parts:
            parts += [plain[done:start], HIDDEN]
        done = max(done, end)
    hidden = "".join([*parts, plain[done:]])
    return text if keep_colours and hidden == _COLOUR.sub("", text).replace("\r", "") else hidden


def redact_settings(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: HIDDEN if is_secret(name) else redact(value) for name, value in settings.items()}


remember(os.environ)
