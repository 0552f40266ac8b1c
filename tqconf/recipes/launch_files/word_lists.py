"""Variables and word splitting where there is no shell: in compose files and in recipes."""

import io
import re
import shlex
from collections.abc import Callable

from tqconf.recipes.launch_files.context import SET_THE_VARIABLES, LaunchFileContext, is_unknown
from tqconf.recipes.launch_files.places import Excerpt, InCommand, Word
from tqconf.recipes.launch_files.supplied import AT_THE_START, Wanted
from tqconf.report.model import OpenQuestion
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import check_command_length, check_entries

LookUp = Callable[[str], str | None]  # returns a variable's value, if it is set
_REFERENCE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<name>[A-Za-z_]\w*)|\{(?P<braced>\w*)(?P<operation>:?[-+?])?)")


class Interpolator:
    """Puts in `$NAME`, `${NAME}` and `${NAME:-default}`, by the rules of Docker Compose."""

    def __init__(self, file_context: LaunchFileContext, look_up: LookUp) -> None:
        self._file_context = file_context
        self._look_up = look_up
        self.looked_up: dict[str, bool] = {}  # whether each was set

    def __call__(self, excerpt: Excerpt) -> Excerpt:
        return excerpt.substituted(self._references(excerpt.text, excerpt.where(0)), lambda new: new.replace("$", "$$"))

    def text(self, text: str, where: str) -> str:
        parts = self._references(text, where)
        ends = [0, *(end for _, end, _ in parts)]
        return (
            "".join(text[done:start] + new for done, (start, _, new) in zip(ends, parts, strict=False))
            + text[ends[-1] :]
        )

    def _references(self, text: str, where: str) -> list[tuple[int, int, str]]:
        check_command_length(len(text))
        parts = []
        end = size = 0
        while found := _REFERENCE.search(text, end):
            end, other = found.end(), ""
            if found["braced"] is not None:
                end = _closing_brace(text, found.end(), where) + 1
                other = text[found.end() : end - 1]
            value = "$" if found["dollar"] else self._value(found, other, where)
            parts.append((found.start(), end, value))
            size += len(value)
            check_command_length(size)
        return parts

    def _value(self, found: re.Match[str], other: str, where: str) -> str:
        name, operation = found["name"] or found["braced"], found["operation"] or ""
        if (other and not operation) or not name.isidentifier():
            raise BadInput(f"{where}: this use of ${name} is not valid here: write $$ for a plain $")
        if re.search(r"\{[{}]|\n", other):
            return self._file_context.unknown(f"{where}: compose may end this default of ${name} elsewhere")
        supplied = self._file_context.supplied
        value = (supplied.take(name, AT_THE_START) or None) if name in supplied else self._look_up(name)
        self.looked_up[name] = value is not None
        is_set = bool(value) if operation.startswith(":") else value is not None
        if operation.endswith("+") and not is_unknown(value or ""):
            return self.text(other, where) if is_set else ""
        if operation.endswith("?") and not is_set:
            found_unset = f"{where}: ${name} has to be set, so with these variables no server starts."
            self._file_context.questions.append(OpenQuestion(found_unset, SET_THE_VARIABLES))
        if operation.endswith("-") and not is_set:
            return self.text(other, where)
        if is_set or name in supplied:
            return value or ""
        return self._file_context.unknown(Wanted(name, f"{where}: ${name} is not set"))


def _closing_brace(text: str, start: int, where: str) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise BadInput(f"{where}: a ${{ has no closing }}")


def split_words(excerpt: Excerpt) -> list[Word]:
    """Split a text at white space, with a shell's quotes and backslashes but none of its other syntax."""
    text = excerpt.text
    check_command_length(len(text))  # shlex takes quadratic time in the length of a word
    stream = io.StringIO(text + " ")
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    words: list[Word] = []
    start = 0
    try:
        for word in lexer:
            while text[start] in lexer.whitespace:
                start += 1
            place = InCommand(excerpt, start, min(stream.tell() - 1, len(text)))
            words.append(Word(word, excerpt.where(start), place, place))
            check_entries(len(words), "the command", "words")
            start = place.end
    except ValueError as error:
        raise BadInput(f"{excerpt.where(start)}: cannot split the command: {str(error).lower()}") from None
    return words
