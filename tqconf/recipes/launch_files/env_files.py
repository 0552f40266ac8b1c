"""Read a `.env` or an `env_file` as Docker Compose does, which is neither as a shell nor as python-dotenv does."""

import re
from pathlib import Path

from tqconf.recipes.launch_files.context import LaunchFileContext, refusal
from tqconf.recipes.launch_files.word_lists import Interpolator, LookUp
from tqconf.text.redaction import remember

_BLANK = re.compile(r"(?:\s+|#.*)*")
_STATEMENT = re.compile(
    r"(?:export[ \t]+)?(?P<name>[\w.-]+)[ \t]*(?:\n|[=:][ \t]*"
    r"""(?:(?:"(?P<double>(?:[^"\\]|\\[\s\S])*)"|'(?P<single>(?:[^'\\]|\\[\s\S])*)')[ \t]*(?:#.*)?(?:\n|\Z)"""
    r"""|(?P<bare>(?![ \t"']).*)))"""
)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "$": "$$", '"': '"', "\\": "\\"}
_RARE_ESCAPES = "abcfv0"


def read_env_file(
    file_context: LaunchFileContext, path: Path, outside: LookUp, earlier: LookUp = lambda _: None
) -> dict[str, str]:
    """Return a file's variables. In a value, `$NAME` is first one from `outside`, and last one from `earlier` files."""
    file, found = file_context.file(path), dict[str, str]()

    def look_up(name: str) -> str | None:
        return next((value for value in (outside(name), found.get(name), earlier(name)) if value is not None), None)

    expand = Interpolator(file_context, look_up)
    at = 0
    while (blank := _BLANK.match(file.text, at)) and (at := blank.end()) < len(file.text):
        file_context.count_work(1)
        where = file.where(at)
        if not (statement := _STATEMENT.match(file.text, at)):
            raise refusal(f"{where}: compose rejects this line, or reads it in another way", "write it as NAME=value")
        name, at = statement["name"], statement.end()
        if statement["single"] is not None:
            found[name] = re.sub(r"\\([\s\S])", lambda one: "'" if one[1] == "'" else one[0], statement["single"])
        elif statement["double"] is not None:
            if set(re.findall(r"\\([\s\S])", statement["double"])) & set(_RARE_ESCAPES):
                found[name] = file_context.unknown(f"{where}: a backslash stands for a control character")
            else:
                text = re.sub(r"\\([\s\S])", lambda one: _ESCAPES.get(one[1], one[0]), statement["double"])
                found[name] = expand.text(text, where)
        elif statement["bare"] is not None:
            found[name] = expand.text(statement["bare"].partition(" #")[0].rstrip(), where)
        elif (value := outside(name)) is not None:  # a name alone
            found[name] = value
    remember(found)
    return found
