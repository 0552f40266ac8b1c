"""Find the secrets in a text that their name (`HF_TOKEN=...`) or their form (`hf_...`) gives away.

All output is searched, so each pattern starts at the edge of a word or at a fixed string, and takes linear time.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from tqconf.text.harmless import is_harmless, random_parts

Span = tuple[int, int]
HEAD = 3  # characters by which a hidden variable's value is recognised after its name
_FIRST_LOOK = 256  # characters after a name that are read to tell whether it has a secret

# These two match a name in lower case, with its words joined by underscores.
_ALWAYS_SECRET = re.compile(
    r"(secret|password|passwd|passphrase|credentials?|creds|authorization|cookie|bearer|webhook(_url)?)$"
    r"|secret_key|access_key|api_?keys?$|(hf|hub|access|auth|api|refresh|session|bearer)_?token$|id_token$"
    r"|(private|license)_key$"
)
_SECRET_AS_A_SETTING = re.compile(r"((^|_)(token|key|auth|pass|pat|sig|signature)|_pwd?)(_?\d+)?$")

_QUOTE = r"""\\{0,7}["']"""  # it is escaped in JSON that stands inside a JSON string
_NAME = re.compile(
    rf"(?<![\w.-])(?<!//)(?P<name>(?=[\w.-]*?(?:token|key|secret|pass|pat|pw|auth|cred|cookie|sig|bearer|hook)"
    r"|(?-i:(?:-e)?[A-Z][A-Z\d_]*\b))[\w.-]+)"
    rf"(?:(?:{_QUOTE})?,?\s+(?:{_QUOTE})?value(?:{_QUOTE})?: +"  # a variable of a Kubernetes pod
    rf"|(?:{_QUOTE}\]?)?(?:=(?!=)| += +|:(?!:)[ \t]*)"
    rf"|(?P<comma>{_QUOTE}, *)|(?P<space>(?:\s|\\\n)+(?![\s-])))",
    re.IGNORECASE | re.ASCII,
)
_VALUE = re.compile(
    rf"""(?:b|\w+\()?(?P<quote>{_QUOTE})(?P<quoted>(?:(?!(?P=quote))(?:\\{{1,7}}[^\n]|[^\n]))*)(?P=quote)?"""
    r"""|(?P<bare>(?:[^\s"'\\&,;)\]}]|[&,;](?![\s"']|[\w-]+=|$))+)"""
)
_LIST_START = re.compile(r"(?:\w{,20}Auth)?[\[(](?:\s|\\+n)*|\n *- ")
_NEXT_IN_LIST = re.compile(r",(?:\s|\\+n)*|\n *- ")
_NEXT_ARGUMENT = re.compile(rf"(?:[ \t]|\\\n)+(?![\s|&<>#(-]|\d>)|, *(?={_QUOTE}[^-])")
_NO_VALUE = re.compile(r"None|null|[Tt]rue|[Ff]alse|[01]|\*+(?:#[\da-f]{2})?|\$\{?[A-Z_]+\}?|-.*|tl\.\w+|\{|")
_LIKE_A_CREDENTIAL = re.compile(r"(?=.*[A-Za-z])(?=.*(?:\d|[A-Z]{2}|[a-z]-[a-z]))[\w.+/=~-]{5,}")

_BY_FORM = re.compile(
    r"://(?P<login>[^/\s\"]+(?=@)|[^/\s:@\"]+:(?!\d+/)[^\s:@\"]+(?=@))"
    r"|://(?:(?:web)?hooks?\.[\w.:-]{1,99}|[\w.:-]{1,99}(?:/[\w-]{1,30}){,3}?/(?:web)?hook(?:s|b2)?)/(?P<hook>[\w/@.~%=+-]+)"
    r"|\bBearer +(?P<bearer>[\w.~+/=-]+)"
    rf"|(?i:authorization|cookie)(?:{_QUOTE})?[:=] *(?P<header>[^\s\"'\\*](?:=\\*\"\w[^\"\n]*\"|[^\"'\\\n])*)"
    r"|PRIVATE KEY-----(?:\s|\\+n)+(?P<pem>[\w+/=\s\\]+)"
    r"|(?<![\w-])(?P<prefixed>(?:hf_[A-Za-z0-9]{16}|(?:sk-|gh[pousr]_|github_pat_|glpat-|nvapi-|AKIA|eyJ)[\w-]{16})[\w.-]*)"
)
# Programs that take a password after a short option. `docker run -u` takes a user and a group.
_GAP = rf"(?:{_QUOTE},)?[ \t]*"
_LOGIN_OPTION = re.compile(rf"(?<![\w-])(?:-[a-zA-Z]{{0,4}}[uU]|--(?:proxy-)?user)=?{_GAP}")
_LOGIN = re.compile(r"(?!\d+:\d+$|root:root$|nobody:)[\w.@+-]*:(?!//|\$).+")
_PASSWORD_OPTION = re.compile(
    rf"(?:\b(?:login|sshpass)\b[^\n;|]{{,120}}?[ '\"]-p|\bredis-cli\b[^\n;|]{{,120}}?[ '\"]-a){_GAP}"
    r"|\bmysql\b[^\n;|]{,120}?[ '\"]-p"
)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[.-]", "_", name).lower()


def is_secret(name: str) -> bool:
    """Tell whether a setting holds a secret, as HF_TOKEN does and --max-num-batched-tokens does not."""
    words = _words(name)
    return bool(_ALWAYS_SECRET.search(words) or _SECRET_AS_A_SETTING.search(words))


def _span(value: re.Match[str]) -> Span:
    return value.span("quoted" if value["quote"] else "bare")


def _values_after(name: re.Match[str], stop: int) -> Iterator[Span]:
    """Yield the place of each value that a name has: one, those of a list, or the arguments of --api-key."""
    text, at = name.string, name.end()
    separator = _NEXT_ARGUMENT if re.fullmatch(r"--api[_-]keys?", name["name"]) else None
    if opening := _LIST_START.match(text, at):
        separator, at = _NEXT_IN_LIST, opening.end()
        stop += at - name.end()
    while at < stop and (value := _VALUE.match(text, at, stop)):
        yield _span(value)
        if not (gap := separator and separator.match(text, value.end(), stop)):
            return
        at = gap.end()


def _has_a_secret(found: re.Match[str], hidden_variables: Mapping[str, Collection[str]]) -> bool:
    text, name = found.string, found["name"]
    before = text[max(found.start() - 12, 0) : found.start()]
    variable = name.removeprefix("-e")
    is_flag = name.startswith("-")
    is_pair = found["comma"] and re.search(rf"\(b?{_QUOTE}$", before)  # as in a list of headers
    is_prose = (found["comma"] or found["space"]) and not (is_flag or is_pair)
    if is_prose or found[0] == "PASS: ":
        return False
    values = [text[start:end] for start, end in _values_after(found, found.end() + _FIRST_LOOK)]
    if any(value[:HEAD] in hidden_variables.get(variable, ()) for value in values):
        return True
    values = [value for value in values if not _NO_VALUE.fullmatch(value)]
    if is_secret(name):
        # `MY_KEY`, `--my-key` and `?key` are settings, while `key` may be any variable in a traceback.
        is_setting = is_flag or name.isupper() or before.endswith(("?", "&"))
        is_login = re.match(r"\w{,20}\(b?[\"']", text[found.end() : found.end() + 24]) and name == "auth"
        certain = is_setting or is_login or _ALWAYS_SECRET.search(_words(name))
        return any(certain or _LIKE_A_CREDENTIAL.fullmatch(value) for value in values)
    if variable in hidden_variables and found[0].endswith("="):
        return not all(is_harmless(variable, value) for value in values)
    is_variable = variable.isupper() and "_" in variable
    return is_variable and any(random_parts(value) and not is_harmless(variable, value) for value in values)


def _named_secrets(text: str, hidden_variables: Mapping[str, Collection[str]]) -> Iterator[Span]:
    at = 0
    while found := _NAME.search(text, at):
        at = found.end("name")
        if _has_a_secret(found, hidden_variables):
            for start, at in _values_after(found, len(text)):
                if at > start:
                    yield start, at


def _passwords_of_programs(text: str) -> Iterator[Span]:
    for option in (_LOGIN_OPTION, _PASSWORD_OPTION):
        at = 0
        while found := option.search(text, at):
            at = found.end()
            first = _VALUE.match(text, at, at + _FIRST_LOOK)
            start = text[slice(*_span(first))] if first else ""
            is_password = _LOGIN.fullmatch(start) if option is _LOGIN_OPTION else not _NO_VALUE.fullmatch(start)
            if is_password and (value := _VALUE.match(text, at)):
                at = value.end()
                yield _span(value)


def find_secrets(text: str, hidden_variables: Mapping[str, Collection[str]] | None = None) -> list[Span]:
    """Return the places of a text's secrets. `hidden_variables` has further names, with the heads of their values."""
    by_form = (found.span(str(found.lastgroup)) for found in _BY_FORM.finditer(text))
    return [*_named_secrets(text, hidden_variables or {}), *_passwords_of_programs(text), *by_form]
