"""What the readers of all formats share: the files, what is not known, and the servers that they find."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tqconf.core.errors import BadInput
from tqconf.core.user_files import check_entries, read_text
from tqconf.servers.launch_files.places import UserFile, Word

GIVE_THE_LOG = "give the command with its values written out, or the server's log, which prints its arguments"
MOST_SCRIPTS = 200  # in one file, counting those of `sh -c` and `source`
MOST_STEPS = 20_000  # commands, counting each call of a function

# A value that cannot be known is one character of Unicode's last private plane, which stands for the reason. It travels
# through variables and nested scripts like any text, and only matters if it ends up in the server's settings.
_FIRST_UNKNOWN = 0x100000
_UNKNOWN = re.compile("[\U00100000-\U0010ffff]")

AddVariable = Callable[[str, str, str], str]  # takes the main file's text, a name and a value; returns the new text
AddFlag = Callable[[str, list[str]], str]


def is_unknown(text: str) -> bool:
    return _UNKNOWN.search(text) is not None


def known_part(text: str, filler: str = "") -> str:
    return _UNKNOWN.sub(filler, text)


def refusal(reason: str, advice: str = GIVE_THE_LOG) -> BadInput:
    return BadInput(f"{reason}: {advice}")


class Reading:
    """One pass over a launch file and the files that it names."""

    def __init__(self, path: Path, texts: Mapping[Path, str]) -> None:
        self.path = path
        self.files = {name: UserFile(name, text, name == path) for name, text in texts.items()}
        self._reasons: dict[str, str] = {}
        self._scripts = self._steps = 0

    def file(self, path: Path) -> UserFile:
        if path not in self.files:
            self.files[path] = UserFile(path, read_text(path, may_be_empty=True), is_main=False)
        return self.files[path]

    def unknown(self, reason: str) -> str:
        """Return the text that stands for a value which cannot be known."""
        check_entries(len(self._reasons), "the file", "values that cannot be known")
        return self._reasons.setdefault(reason, chr(_FIRST_UNKNOWN + len(self._reasons)))

    def why_unknown(self, text: str) -> str | None:
        found = _UNKNOWN.search(text)
        reasons = (reason for reason, mark in self._reasons.items() if found and mark == found[0])
        return next(reasons, "it has a character for private use") if found else None

    def count_script(self) -> None:
        self._scripts += 1
        check_entries(self._scripts, "the file", "scripts", MOST_SCRIPTS)

    def count_step(self) -> None:
        self._steps += 1
        check_entries(self._steps, "the script", "commands", MOST_STEPS)


@dataclass
class Container:
    """How a server's container is started, whichever format says so."""

    run: list[str]  # `docker run` and its options
    image: str | None  # None if the file builds it
    entrypoint: list[Word] | None  # None for the image's own
    arguments: list[Word]
    variables: dict[str, str]
    where: str
    names: list[str] = field(default_factory=list)
    mounts: dict[str, Path | str] = field(default_factory=dict)  # by path inside: a path outside, or a file's text
    workdir: str | None = None
    unseen_variables: str | None = None  # why it may have other variables too
    add_variable: AddVariable | None = None
    notes: list[str] = field(default_factory=list)
    is_command: bool = False  # whether the file has the `docker run` itself, with its variables and its entry point


@dataclass
class FoundServer:
    """A command that starts a server, before its flags are given a meaning."""

    program: list[str]  # the words before the model; none for an image's own entry point
    arguments: list[Word]
    where: str
    variables: dict[str, str] = field(default_factory=dict)  # that the file sets outside a container
    names: list[str] = field(default_factory=list)  # by which --service can choose it
    container: Container | None = None
    folder: Path | None = None  # where the script has gone, if that is known
    is_sure: bool = True  # False if only its flags suggest that the program is a server
    refusal: str | None = None  # why it cannot be read
    notes: list[str] = field(default_factory=list)
    slips: list[str] = field(default_factory=list)  # where a shell would not do what was evidently meant
    setup: list[str] = field(default_factory=list)  # the programs that run first, and might change the build
    touched: list[str] = field(default_factory=list)  # words of earlier commands, which may name files that they write
    unseen_variables: str | None = None
    add_variable: AddVariable | None = None
    add_flag: AddFlag | None = None  # for a format that does not add flags after its last word
    geometry: str | None = None
    version: str | None = None
