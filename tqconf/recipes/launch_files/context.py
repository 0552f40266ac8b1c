"""What the readers of all formats share: the files, what is not known, and the servers that they find."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.places import UserFile, Word
from tqconf.recipes.launch_files.supplied import ARGUMENTS, OPTION, SuppliedValues, Wanted, is_name
from tqconf.report.model import OpenQuestion
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import check_entries, read_text

GIVE_THE_LOG = "give the command with its values written out, or the server's log, which prints its arguments"
SET_THE_VARIABLES = (
    f"add {OPTION} NAME=VALUE for each variable that you start it with, or {OPTION} @=WORDS for arguments"
)
MOST_SCRIPTS = 200  # in one file, counting those of `sh -c` and `source`
MOST_STEPS = 20_000  # commands, counting each call of a function
MOST_WORK = 500_000  # words and variables, counting each time that one is expanded or handed on

# A value that cannot be known is one character of Unicode's last private plane, which stands for the reason. It travels
# through variables and nested scripts like any text, and only matters if it ends up in the server's settings.
# A reason may itself hold such marks: those of the values that would settle it.
_FIRST_UNKNOWN = 0x100000
_UNKNOWN = re.compile("[\U00100000-\U0010ffff]")

AddVariable = Callable[[str, str, str], str]  # takes the main file's text, a name and a value; returns the new text
AddFlag = Callable[[str, list[str]], str]


def is_unknown(text: str) -> bool:
    return not text.isascii() and _UNKNOWN.search(text) is not None


def known_part(text: str, filler: str = "") -> str:
    return text if text.isascii() else _UNKNOWN.sub(filler, text)


def unknown_part(text: str) -> str:
    return "" if text.isascii() else "".join(dict.fromkeys(_UNKNOWN.findall(text)))


class NotFollowed(BadInput):
    """A script does something that the reader leaves alone."""

    def __init__(self, where: str, what: str) -> None:
        self.reason = f"{where}: the suite does not follow {what}"
        super().__init__(f"{self.reason}: {GIVE_THE_LOG}")


def refusal(reason: str, advice: str = GIVE_THE_LOG) -> BadInput:
    return BadInput(f"{reason}: {advice}")


class LaunchFileContext:
    """One pass over a launch file and the files that it names."""

    def __init__(self, path: Path, texts: Mapping[Path, str], settings: Sequence[str] = ()) -> None:
        self.path = path
        self.supplied = SuppliedValues(settings)
        self.files = {name: UserFile(name, text, name == path) for name, text in texts.items()}
        self.questions: list[OpenQuestion] = []  # that bear on every server of the file
        self.written: dict[str, int] = {}  # the names of the files that commands may have written, numbered in order
        self.earlier: dict[str, dict[str, str]] = {}  # by a mark that has overwritten all variables, their old values
        self._marks: dict[str | Wanted, str] = {}  # by reason
        self._wanted: dict[str, Wanted] = {}  # by mark, if the user can supply that very value
        self._settled_by: dict[str, str] = {}  # by mark, the marks of the variables that would settle it, if any would
        self._reasons: dict[str, str] = {}  # by mark
        self._scripts = self._steps = self._work = 0

    def file(self, path: Path) -> UserFile:
        if path not in self.files:
            self.files[path] = UserFile(path, read_text(path, may_be_empty=True), is_main=False)
        return self.files[path]

    def note_written(self, words: Iterable[str]) -> None:
        """Take note of a command's words that may name files which it writes."""
        for word in words:
            self.written.setdefault(PurePosixPath(known_part(word)).name, len(self.written))

    def check_not_written(self, path: str, where: str, among_first: int | None = None) -> None:
        """Refuse a file whose text here may not be what the server gets."""
        name = PurePosixPath(path).name
        if name in self.written and (among_first is None or self.written[name] < among_first):
            raise refusal(f"{where}: an earlier command may write {name}")

    def unknown(self, reason: str | Wanted) -> str:
        """Return the text that stands for a value which cannot be known."""
        check_entries(len(self._reasons), "the file", "values that cannot be known")
        mark = self._marks.setdefault(reason, chr(_FIRST_UNKNOWN + len(self._marks)))
        self._reasons[mark] = known_part(reason.reason if isinstance(reason, Wanted) else reason)
        if isinstance(reason, Wanted):
            self._wanted[mark] = reason
            self._settled_by |= {mark: mark} if reason.is_variable else {}
        elif self.can_be_settled(reason):
            self._settled_by[mark] = unknown_part("".join(self._settled_by[one] for one in unknown_part(reason)))
        return mark

    def can_be_settled(self, text: str) -> bool:
        """Tell whether a text is unknown only for want of variables that the user can supply."""
        return is_unknown(text) and all(mark in self._settled_by for mark in unknown_part(text))

    def asking_for(self, name: str, text: str, *, in_any_case: bool = False) -> str:
        """Return a variable's text. If it is unknown and no other variables would settle it, this one is asked for."""
        if not (reason := self.why_unknown(text)) or not is_name(name) or name == ARGUMENTS:
            return text
        if self.can_be_settled(text) and not in_any_case:
            return text
        return _UNKNOWN.sub(self.unknown(Wanted(name, reason, self.earlier.get(text, {}).get(name))), text)

    def value_of(self, name: str, text: str) -> str:
        """Return a variable's text, or the user's value if the text is unknown."""
        if not (reason := self.why_unknown(text)):
            self.supplied.note_known(name, text)
        return self.supplied.take(name, reason) if reason and name in self.supplied else self.asking_for(name, text)

    def wanted_for(self, text: str) -> list[Wanted]:
        """Return the values to ask the user for, to make a text known as far as any can."""
        marks = sorted({one for mark in unknown_part(text) for one in self._settled_by.get(mark, mark)})
        return [self._wanted[mark] for mark in marks if mark in self._wanted]

    def why_unknown(self, text: str) -> str | None:
        """Return the reasons for all that is unknown in a text, in one phrase. None if all of it is known."""
        reasons = (self._reasons.get(mark, "it has a character for private use") for mark in unknown_part(text))
        return "; ".join(dict.fromkeys(reasons)) or None

    def count_script(self) -> None:
        self._scripts += 1
        check_entries(self._scripts, "the file", "scripts", MOST_SCRIPTS)

    def count_step(self) -> None:
        self._steps += 1
        check_entries(self._steps, "the script", "commands", MOST_STEPS)

    def count_work(self, amount: int) -> None:
        self._work += amount
        check_entries(self._work, "the file", "words and variables in all", MOST_WORK)


@dataclass
class Container:
    """How a server's container is started, whichever format says so."""

    run: list[str]  # `docker run` and its options
    image: str | None  # None if the file builds it
    entrypoint: list[Word] | None  # None for the image's own
    arguments: list[Word]
    environment: Environment
    where: str
    names: list[str] = field(default_factory=list)
    # Each path inside at which something is mounted, with a path outside, a file's text, or None if it is not at hand.
    mounts: dict[str, Path | str | None] = field(default_factory=dict)
    workdir: str | None = None
    outside: dict[str, str] = field(default_factory=dict)  # the variables of the file that `docker run` itself reads
    add_variable: AddVariable | None = None
    notes: list[str] = field(default_factory=list)
    questions: list[OpenQuestion] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    why_cannot_start: str | None = None  # why `run` cannot start it as the file does
    is_command: bool = False  # whether the file has the `docker run` itself, with its variables and its entry point

    def file_at(self, path: PurePosixPath) -> Path | str | None:
        """Return the file that is mounted at a path inside, or its text if a manifest has that."""
        inside = PurePosixPath(os.path.normpath(path))
        for target in sorted(self.mounts, key=lambda target: len(PurePosixPath(target).parts), reverse=True):
            source = self.mounts[target]
            if inside.is_relative_to(target):
                if not isinstance(source, Path):
                    return source if inside == PurePosixPath(target) else None
                outside = source / inside.relative_to(target)
                return outside if os.path.isfile(outside) else None
        return None

    def check_mount(self, file_context: LaunchFileContext, target: str, where: str) -> None:
        if reason := file_context.why_unknown(target):
            found = f"{where}: this mount may cover the image's code, since {reason}."
            self.questions.append(OpenQuestion(found, "write its path out", about_the_subject=True))


@dataclass
class FoundServer:
    """A command that starts a server, before its flags are given a meaning."""

    program: list[str]  # the words before the model; none for an image's own entry point
    arguments: list[Word]
    where: str
    environment: Environment = field(default_factory=Environment)  # its own, inside any container
    names: list[str] = field(default_factory=list)  # by which --service can choose it
    container: Container | None = None
    folder: Path | None = None  # that it starts in, inside any container, if that is known
    has_moved: bool = False  # whether a script has changed that folder
    is_sure: bool = True  # False if only its flags suggest that the program is a server
    refusal: str | None = None  # why it cannot be read
    depends_on: str = ""  # the unknown values that are behind that refusal, if any are
    notes: list[str] = field(default_factory=list)  # how it was read, where that has no bearing on a verdict
    questions: list[OpenQuestion] = field(default_factory=list)  # and where it has
    setup: list[str] = field(default_factory=list)  # the commands that run first, and may change the build
    written_before: int = 0  # how many of `Reading.written` were noted before it starts
    add_variable: AddVariable | None = None
    add_flag: AddFlag | None = None  # for a format that does not add flags after its last word
    geometry: str | None = None
    version: str | None = None
