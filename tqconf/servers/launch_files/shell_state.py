"""What a shell knows at one point of a script: its variables, its folder, and whether it gets there for certain."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqconf.core.redaction import remember
from tqconf.core.user_files import check_command_length
from tqconf.servers.launch_files.places import InCommand, Place, Word
from tqconf.servers.launch_files.reading import Reading, is_unknown, known_part

_NEVER_OVERWRITTEN = ("@", "0", "BASH_SOURCE", "HOME", "PWD")
_SET_BY_THE_SHELL = re.compile(r"HOSTNAME|(HOST|MACH|OS)TYPE|E?UID|PPID|RANDOM|SECONDS|BASH(PID|_VERSION)?")


@dataclass(frozen=True)
class Fragment:
    """A part of a word, once its variables are looked up."""

    text: str
    splits: bool = False  # whether white space in it separates words
    written: tuple[InCommand, ...] = ()  # where its text comes from
    whole: Place | None = None  # of the word that it is, if that was passed on as an argument or an array's item


Value = tuple[Fragment, ...]  # an array's items; a plain variable has one


def value_of(words: Sequence[Word]) -> Value:
    return tuple(
        Fragment(word.text, written=(word.place,) if isinstance(word.place, InCommand) else (), whole=word.place)
        for word in words
    )


class Exited(Exception):
    """The script ends here for certain."""


class Replaced(Exited):
    """Another program takes the shell's place, by `exec`."""


class Returned(Exception):
    """The function, or the file that `source` reads, ends here for certain."""


@dataclass
class ShellScope:
    """All that a subshell has a copy of."""

    folder: Path | None  # None if it is not known
    values: dict[str, Value | None] = field(default_factory=dict)  # None for one that was unset; "@" for the arguments
    exported: set[str] = field(default_factory=set)
    exports_all: bool = False
    overwritten: str | None = None  # why any variable may have changed, apart from those that were set since
    set_since: set[str] = field(default_factory=set)
    may_have_returned: str | None = None  # the branch that holds a `return`


class Shell:
    def __init__(
        self, reading: Reading, inherited: Mapping[str, str], folder: Path | None, arguments: Sequence[Word] | None
    ) -> None:
        """`folder` is where it starts, or None in a container. `arguments` start with $0, and are None if not known."""
        self.reading = reading
        self.scope = ShellScope(folder)
        self.sees_files = folder is not None
        self.locals: list[dict[str, Value | None]] = []  # for each running function, the values to restore
        self._inherited = inherited
        self._branch: str | None = None
        self._looked_up: dict[str, bool] = {}  # the variables that are left to the caller, and whether each is set
        values = self.scope.values
        values["0"] = values["BASH_SOURCE"] = (Fragment(str(reading.path.absolute())),)
        values["PWD"] = (Fragment(str(Path.cwd())),)
        if arguments is not None:
            values["0"] = value_of(arguments[:1]) or None
            values["@"] = value_of(arguments[1:])

    @property
    def doubt(self) -> str | None:
        """The branch or loop on which it depends whether the script gets here."""
        return self._branch or self.scope.may_have_returned

    @contextmanager
    def perhaps(self, branch: str | None) -> Iterator[None]:
        before = self._branch
        self._branch = before or branch
        try:
            yield
        finally:
            self._branch = before

    @contextmanager
    def subshell(self) -> Iterator[None]:
        old = self.scope
        self.scope = replace(old, values=dict(old.values), exported=set(old.exported), set_since=set(old.set_since))
        try:
            with suppress(Exited, Returned):
                yield
        finally:
            self.scope = old

    @contextmanager
    def as_guard(self) -> Iterator[None]:
        """Go on as if a branch had not been taken, if it exits. Such a branch checks that the server can start."""
        scope = self.scope
        values, exported = dict(scope.values), set(scope.exported)
        try:
            yield
        except Replaced:
            raise
        except Exited:
            scope.values, scope.exported = values, exported

    @contextmanager
    def until_return(self) -> Iterator[None]:
        before = self.scope.may_have_returned
        with suppress(Returned):
            yield
        self.scope.may_have_returned = before

    @contextmanager
    def in_function(self, arguments: Value, prefix: Mapping[str, Value]) -> Iterator[None]:
        """`prefix` has the variables that are set in front of the call."""
        scope = self.scope
        had, exported = set(scope.values), set(scope.exported)
        self.locals.append({name: scope.values.get(name) for name in ("@", *prefix)})
        scope.values |= {"@": arguments, **prefix}
        scope.exported |= set(prefix)
        scope.set_since |= set(prefix)
        try:
            with self.until_return():
                yield
        finally:
            for name, value in self.locals.pop().items():
                scope.values[name] = value
                if name not in had:
                    del scope.values[name]
                if name not in exported:
                    scope.exported.discard(name)

    def lookup(self, name: str) -> Value | None:
        scope = self.scope
        if name.isdigit() and name != "0":
            arguments = self.lookup("@") or ()
            if any(is_unknown(argument.text) for argument in arguments[: int(name) - 1]):  # how many words is that?
                return (Fragment("".join(argument.text for argument in arguments)),)
            return arguments[int(name) - 1 : int(name)] or None
        if scope.overwritten and name not in scope.set_since and name not in _NEVER_OVERWRITTEN:
            return self.unknown(scope.overwritten)
        if name in scope.values:
            return scope.values[name]
        if _SET_BY_THE_SHELL.fullmatch(name) and name not in self._inherited:
            return self.unknown(f"the shell itself sets ${name}")
        self._looked_up[name] = name in self._inherited
        return (Fragment(self._inherited[name]),) if name in self._inherited else None

    def unknown(self, reason: str) -> Value:
        return (Fragment(self.reading.unknown(reason)),)

    def assign(self, name: str, value: Value | None) -> None:
        check_command_length(sum(len(item.text) for item in value or ()))
        for item in value or ():
            if not is_unknown(item.text):
                remember({name: item.text})
        if self.doubt:  # the text stays between the marks, so that a server's command is still seen in it
            mark = self.reading.unknown(f"${name} depends on {self.doubt}")
            value = tuple(Fragment(f"{mark}{known_part(item.text)}{mark}") for item in value or [Fragment("")])
        self.scope.values[name] = value
        self.scope.set_since.add(name)
        if self.scope.exports_all and name != "@":
            self.scope.exported.add(name)

    def overwrite(self, reason: str) -> None:
        """Make every variable unknown until it is set again."""
        self.scope.overwritten = reason
        self.scope.set_since = set()

    def change_folder(self, target: str | None, where: str) -> None:
        scope = self.scope
        is_known = target and not is_unknown(target) and not self.doubt
        scope.folder = scope.folder / target if scope.folder and target and is_known else None
        scope.values["PWD"] = (
            (Fragment(os.path.abspath(scope.folder)),) if scope.folder else self.unknown(f"{where} changes the folder")
        )

    def environment(self) -> dict[str, str]:
        """Return the variables that the script has set, and that a program would get."""
        scope = self.scope
        names = [name for name in scope.values if name in scope.exported or name in self._inherited]
        return {name: value[0].text for name in names if name != "PWD" and (value := scope.values[name])}

    def assumptions(self, passed_on: Mapping[str, str]) -> Iterator[str]:
        """Yield what the user should know of how a command with these variables was read."""
        if "@" in self._looked_up:
            yield "read as if the script were given no arguments"
        if unset := [name for name, is_set in self._looked_up.items() if not is_set and name not in ("@", "HOME")]:
            yield f"read with these variables not set: {', '.join(unset[:20])}"
        taken = [name for name, is_set in self._looked_up.items() if is_set and not re.search("HOME|PATH|USER", name)]
        if taken and self.sees_files:
            yield f"read with these variables from your environment: {', '.join(taken[:20])}"
        with_values = [name for name, value in self.scope.values.items() if value is not None]
        if kept := [name for name in with_values if name.startswith("VLLM_") and name not in passed_on]:
            yield f"these variables are not exported, so the server does not get them: {', '.join(kept[:20])}"
