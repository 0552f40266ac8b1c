"""Split a pasted command into words, as a shell would. Nothing in it is ever run by a shell."""

import os
import re
import shlex

from tqconf.core.errors import BadInput

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_END_OF_COMMAND = re.compile(r"[&|]$|\d?>|&>")
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ")  # as blogs print quotes and spaces


def _expand(word: str, variables: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if (result := variables.get(name, os.environ.get(name, found[3]))) is None:
            raise BadInput(f"${name} is not set")
        return result

    if "$(" in word or "`" in word:
        raise BadInput("a recipe cannot run other commands: put their output in its place")
    return os.path.expanduser(_VARIABLE.sub(value, word))


def split(text: str) -> tuple[dict[str, str], list[str]]:
    """Return the variables that are set before the command, and its words up to any pipe or redirection."""
    text = re.sub(r"(?m)^\s*(```.*|set -\w.*)$|^\s*\$ ", "", text.translate(_TYPOGRAPHY))
    text = re.sub(r"\\[ \t]*$", " ", re.sub(r"(?m)(^|\s)#(\s.*|!.*|--.*)?$", "", text), flags=re.MULTILINE)
    try:
        pending = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"cannot split the command: {str(error).lower()}") from None
    variables: dict[str, str] = {}
    words: list[str] = []
    for word in pending:
        if _END_OF_COMMAND.match(word):
            break
        if not words and (assignment := _ASSIGNMENT.fullmatch(word.removesuffix(";"))):
            variables[assignment[1]] = _expand(assignment[2], variables)
        elif words or word not in ("export", "env", "exec", "nohup", "&&", ";"):
            words.append(_expand(word, variables))
    return variables, words
