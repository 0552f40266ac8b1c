"""Words that know where they are written, so that a message can name the line and a change can keep the layout."""

import re
import shlex
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

Escape = Callable[[str], str]


def unchanged(text: str) -> str:
    return text


@dataclass(eq=False)
class UserFile:
    path: Path
    text: str
    is_main: bool = True  # False for one that the main file names

    def __post_init__(self) -> None:
        self._newlines = [found.start() for found in re.finditer("\n", self.text)]

    def where(self, offset: int) -> str:
        line = f"line {bisect_left(self._newlines, offset) + 1}"
        return line if self.is_main else f"{line} of {self.path.name}"

    def excerpt(self) -> "Excerpt":
        return Excerpt(self, self.text, range(len(self.text) + 1), range(1, len(self.text) + 2))


@dataclass(frozen=True, eq=False)
class Excerpt:
    """A file's text, or a text that is quoted in it, such as a script in a YAML string."""

    file: UserFile
    text: str
    starts: Sequence[int]  # where in the file each character starts, and then where the text ends
    ends: Sequence[int]
    escape: Escape = unchanged  # how new text has to be written here

    @property
    def is_the_main_file(self) -> bool:
        return self.file.is_main and len(self.text) == len(self.file.text)

    def where(self, index: int) -> str:
        return self.file.where(self.starts[min(index, len(self.text))])

    def quoted(self, text: str, start: int, end: int, escape: Escape) -> "Excerpt":
        """Return the excerpt for a text that is spelt between these indices, with quotes, escapes or indentation."""
        starts, ends = [], []
        at = start
        for character in text:
            spellings = [escape(character), character, *("\n" if character == " " else "")]
            while at < end and not self.text.startswith(tuple(spellings), at):
                at += 1
            starts.append(self.starts[at if at < end else start])
            if at < end:
                at += len(next(one for one in spellings if self.text.startswith(one, at)))
            ends.append(self.ends[max(at - 1, 0)])
        last = ends[-1] if ends else self.starts[start]
        return Excerpt(self.file, text, [*starts, last], [*ends, last], lambda new: self.escape(escape(new)))

    def substituted(self, parts: Sequence[tuple[int, int, str]], escape: Escape = unchanged) -> "Excerpt":
        """Return the excerpt with these ranges replaced, which must be in order."""
        text: list[str] = []
        starts: list[int] = []
        ends: list[int] = []
        done = 0
        for start, end, new in parts:
            text += [self.text[done:start], new]
            starts += [*self.starts[done:start], *[self.starts[start]] * len(new)]
            ends += [*self.ends[done:start], *[self.ends[end - 1]] * len(new)]
            done = end
        whole = "".join(text) + self.text[done:]
        return Excerpt(
            self.file,
            whole,
            [*starts, *self.starts[done:]],
            [*ends, *self.ends[done:]],
            lambda new: self.escape(escape(new)),
        )

    def blanked(self, pattern: str) -> "Excerpt":
        """Return the excerpt with spaces in place of what matches, apart from newlines."""
        return replace(self, text=re.sub(pattern, lambda found: re.sub(".", " ", found[0]), self.text))


class Place(Protocol):
    """Where a word is written. Each method takes the file's text, and returns it changed."""

    @property
    def file(self) -> UserFile: ...

    def without(self, text: str) -> str: ...

    def replaced(self, text: str, word: str) -> str: ...

    def followed_by(self, text: str, words: Sequence[str]) -> str: ...

    def inside(self, value: str) -> Excerpt:
        """Return the word's value as an excerpt, to read it as a script."""


def line_around(text: str, start: int, end: int) -> tuple[int, int]:
    """Return where the line of `start` begins, and where that of `end` has its newline."""
    newline = text.find("\n", end)
    return text.rfind("\n", 0, start) + 1, len(text) if newline < 0 else newline


@dataclass(frozen=True)
class InCommand:
    """A word among others that white space separates."""

    excerpt: Excerpt
    start: int
    end: int

    @property
    def file(self) -> UserFile:
        return self.excerpt.file

    @property
    def spelling(self) -> str:
        return self.excerpt.text[self.start : self.end]

    @property
    def _span(self) -> tuple[int, int]:
        return self.excerpt.starts[self.start], self.excerpt.ends[self.end - 1]

    def without(self, text: str) -> str:
        start, end = self._span
        first, last = line_around(text, start, end)
        before, after = text[first:start], text[end:last]
        if before.strip() in ("", "-") and after.strip() in ("", "\\"):  # its line has nothing else
            above = text[:first] if after.strip() else re.sub(r"[ \t]*\\[ \t]*\n\Z", "\n", text[:first])
            return above + text[last + 1 :]
        if before.strip() and before.endswith((" ", "\t")):
            return text[:start].rstrip(" \t") + text[end:]
        return text[:start] + text[end:].lstrip(" \t")

    def replaced(self, text: str, word: str) -> str:
        start, end = self._span
        return text[:start] + self.excerpt.escape(shlex.quote(word)) + text[end:]

    def followed_by(self, text: str, words: Sequence[str]) -> str:
        end = self._span[1]
        first, last = line_around(text, end, end)
        new = self.excerpt.escape(shlex.join(words))
        if indent := re.match(r"([ \t]*)--?[A-Za-z]", text[first:end]):  # flags have lines of their own
            if re.search(r"\\[ \t]*\n\Z", text[max(first - 80, 0) : first]):
                return f"{text[:end]} \\\n{indent[1]}{new}{text[end:]}"
            if re.fullmatch(r"\s*(#.*)?", text[end:last]):
                return f"{text[:last]}\n{indent[1]}{new}{text[last:]}"
        return f"{text[:end]} {new}{text[end:]}"

    def preceded_by(self, text: str, spelling: str) -> str:
        start = self._span[0]
        line = text[text.rfind("\n", 0, start) + 1 : start]
        has_own_line = not line.strip() and text[: start - len(line)].endswith("\\\n")
        gap = f" \\\n{line}" if has_own_line else " "
        return text[:start] + self.excerpt.escape(spelling) + gap + text[start:]

    def inside(self, value: str) -> Excerpt:
        def in_double_quotes(new: str) -> str:
            return re.sub(r'[$`"\\]', r"\\\g<0>", new)

        def in_single_quotes(new: str) -> str:
            return new.replace("'", "'\\''")

        escape = in_double_quotes if self.spelling.startswith('"') else in_single_quotes
        return self.excerpt.quoted(value, self.start + 1, self.end, escape)


@dataclass(frozen=True)
class Word:
    text: str
    where: str  # such as "line 3"
    place: Place | None = field(default=None, repr=False)  # None if it is not written out
    used_at: Place | None = field(default=None, repr=False)  # of the `$NAME` that brought it into the command


def assignment(name: str, value: str) -> str:
    return f"{name}={shlex.quote(value)}"


def texts(words: Sequence[Word]) -> list[str]:
    return [word.text for word in words]
