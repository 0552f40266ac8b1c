"""Split a pasted command into words, as a shell would. Nothing in it is ever run by a shell."""

import os
import re
import shlex

from tqconf.core.errors import BadInput
from tqconf.core.user_files import check_command_length, check_entries

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_END_OF_COMMAND = re.compile(r"[&|]$|\d?>|&>")
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ")  # as blogs print quotes and spaces


def _expand(word: str, variables: dict[str, str], used: int) -> str:
    """Put the variables' values into a word, after `used` characters of the command."""

    def value(found: re.Match[str]) -> str:
        nonlocal used
        name = found[1] or found[2]
        if (result := variables.get(name, os.environ.get(name, found[3]))) is None:
            raise BadInput(f"${name} is not set")
        used += len(result)
        check_command_length(used)
        return result

    if "$(" in word or "`" in word:
        raise BadInput("a recipe cannot run other commands: put their output in its place")
    if "${" in word.rpartition("}")[2]:
        raise BadInput("a ${ has no closing }")
    return os.path.expanduser(_VARIABLE.sub(value, word))


def split(text: str) -> tuple[dict[str, str], list[str]]:
    """Return the variables that are set before the command, and its words up to any pipe or redirection."""
    text = re.sub(r"(?m)^[ \t]*(```.*|set -\w.*)$|^[ \t]*\$ ", "", text.translate(_TYPOGRAPHY))
    text = re.sub(r"(?m)(^|[ \t])#([ \t].*|!.*|--.*)?$", "", text)
    text = re.sub(r"\n\s*\n", "\n", re.sub(r"(?m)\\[ \t]*$", " ", text))
    check_command_length(len(text))  # shlex takes quadratic time in the length of a word
    if "\0" in text:
        raise BadInput("a command cannot hold a null character")
    try:
        pending = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"cannot split the command: {str(error).lower()}") from None
    check_entries(len(pending), "the command", "words")
    variables: dict[str, str] = {}
    words: list[str] = []
    used = 0
    for word in pending:
        if _END_OF_COMMAND.match(word):
            break
        if not words and (assignment := _ASSIGNMENT.fullmatch(word.removesuffix(";"))):
            variables[assignment[1]] = _expand(assignment[2], variables, used)
            used += len(variables[assignment[1]])
        elif words or word not in ("export", "env", "exec", "nohup", "&&", ";"):
            words.append(_expand(word, variables, used))
            used += len(words[-1])
        check_command_length(used)
    return variables, words
