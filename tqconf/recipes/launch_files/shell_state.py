"""What a shell knows at one point of a script: its variables, its folder, and whether it gets there for certain."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tqconf.recipes.launch_files.context import (
    SET_THE_VARIABLES,
    Container,
    LaunchFileContext,
    is_unknown,
    known_part,
    refusal,
    unknown_part,
)
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.places import Excerpt, InCommand, Place, Word
from tqconf.recipes.launch_files.shell_syntax import Syntax
from tqconf.recipes.launch_files.supplied import ARGUMENTS, AT_THE_START, Wanted
from tqconf.report.model import OpenQuestion
from tqconf.text.redaction import remember
from tqconf.text.user_files import check_command_length, check_entries

_NEVER_OVERWRITTEN = ("@", "0", "BASH_SOURCE", "HOME", "PWD")
_NEVER_PASSED_ON = ("@", "0", "BASH_SOURCE", "PWD")
_SET_BY_THE_SHELL = re.compile(
    r"HOSTNAME|(HOST|MACH|OS)TYPE|E?UID|GROUPS|PPID|S?RANDOM|(EPOCH)?SECONDS|BASH(PID|_(?!ENV)\w+)?|FUNCNAME|LINENO|IFS"
    r"|OLDPWD|OPTIND|PIPESTATUS|SHLVL|_"
)
_LONG_OPTIONS = {"allexport": "a", "errexit": "e", "nounset": "u", "noexec": "n", "keyword": "k", "pipefail": "O"}
_LONGEST_SECRET = 2048  # a longer value is a list that grows, and is searched for secrets once it reaches a server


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


@dataclass(frozen=True)
class Variable:
    value: Value | None  # None if it is not set
    is_exported: bool | str = False  # an unknown value, if that depends on a branch
    is_array: bool = False  # which no program gets
    is_readonly: bool = False
    era: int = 0  # how often all variables had been overwritten when it was set
    may_be_unset: bool = False  # whether only one branch has set it


class Function(NamedTuple):
    excerpt: Excerpt
    body: Syntax
    unknown_cause: str | None  # the branch that defines it


class Exited(Exception):
    """The script ends here for certain."""


class Replaced(Exited):
    """Another program takes the shell's place, by `exec`."""


class Returned(Exception):
    """The function, or the file that `source` reads, ends here for certain."""


@dataclass
class ShellScope:
    """All that a subshell has a copy of. A copy holds only what it changes, so that making one takes no time."""

    folder: Path | None  # None if it is not known
    has_moved: bool = False
    variables: ChainMap[str, Variable] = field(
        default_factory=ChainMap
    )  # that the script changed; "@" is its arguments
    functions: ChainMap[str, list[Function]] = field(default_factory=ChainMap)  # each definition that may hold
    options: frozenset[str] = frozenset()  # the letters of `set`, with an O for pipefail, which has none
    overwritten: str | None = None  # an unknown value that any variable may have, apart from those that were set since
    era: int = 0
    may_have_returned: str | None = None  # the branch that holds a `return`

    def copy(self) -> "ShellScope":
        return replace(self, variables=self.variables.new_child(), functions=self.functions.new_child())


class Shell:
    def __init__(
        self,
        file_context: LaunchFileContext,
        given: Environment,
        folder: Path | None,
        arguments: Sequence[Word] | None,
        *,
        container: Container | None = None,
    ) -> None:
        """`arguments` start with $0, and are None for the user's own script. A container's shell sees its mounts."""
        self.file_context = file_context
        self.scope = ShellScope(folder)
        self.container = container
        self.sees_files = container is None
        self.program = "bash"
        self.locals: list[dict[str, Variable | None]] = []  # for each running function, the variables to restore
        self.questions: list[OpenQuestion] = []
        self.has_started_server = False
        self.has_failed = False  # whether the last command is known to have failed
        self._given = given
        self._has_arguments = arguments is not None
        self._has_exited = False
        self._branch: str | None = None
        self._looked_up: dict[str, bool] = {}  # the variables that are left to the caller, and whether each is set
        variables = self.scope.variables
        variables["0"] = variables["BASH_SOURCE"] = Variable((Fragment(str(file_context.path.absolute())),))
        variables["PWD"] = Variable((Fragment(str(folder)),) if folder else self.unknown("the folder is not known"))
        if arguments is not None:
            variables["0"], variables["BASH_SOURCE"] = Variable(value_of(arguments[:1]) or None), Variable(None)
            variables["@"] = Variable(value_of(arguments[1:]))
        if given.changes.get("BASH_ENV"):
            self.overwrite("a shell first reads the file that BASH_ENV names")

    # Control

    @property
    def unknown_cause(self) -> str | None:
        """The branch or loop on which it depends whether the script gets here."""
        returned = self.scope.may_have_returned
        return self._branch + unknown_part(returned or "") if self._branch else returned

    def undecidable(self, what: str) -> str:
        """Return the name of a branch or a loop that no value of the user's would decide."""
        return what + self.file_context.unknown(what)

    @contextmanager
    def perhaps(self, branch: str | None) -> Iterator[None]:
        before = self._branch
        self._branch = known_part(before) + unknown_part(before + (branch or "")) if before else branch
        try:
            yield
        finally:
            self._branch = before

    @contextmanager
    def subshell(self) -> Iterator[None]:
        old, old_locals = self.scope, self.locals
        self.scope, self.locals = old.copy(), [dict(frame) for frame in old_locals]
        try:
            with suppress(Exited, Returned):
                yield
        finally:
            self.scope, self.locals = old, old_locals

    @contextmanager
    def noting_changes(self) -> Iterator[dict[str, Variable]]:
        """Yield a dictionary that collects the variables which the block changes. Clearing it takes them back."""
        scope = self.scope
        outer = scope.variables
        scope.variables = outer.new_child(changed := dict[str, Variable]())
        try:
            yield changed
        finally:
            outer.update(changed)
            scope.variables = outer

    @contextmanager
    def as_guard(self, where: str) -> Iterator[None]:
        """Go on as if a branch had not been taken, if it exits before any server. It checks that one can start."""
        with self.noting_changes() as changed:
            try:
                yield
            except Exited as exited:
                if isinstance(exited, Replaced) or self.has_started_server:
                    raise
                changed.clear()
                self.note_early_exit(where)

    def note_early_exit(self, where: str) -> None:
        found = f"{where}: with these variables and arguments, the script exits before it starts the server."
        if not self._has_exited:  # once is enough
            self.questions.append(OpenQuestion(found, SET_THE_VARIABLES))
        self._has_exited = True

    def needs_bash(self, what: str, where: str) -> None:
        """Take note of something that another shell would not do as bash does."""
        if self.program != "bash":
            found = f"{where}: {what} was read as bash does it, and `{self.program}` runs this script."
            self.questions.append(OpenQuestion(found, f"write bash in place of {self.program}"))
            self.program = "bash"  # once is enough

    @contextmanager
    def until_return(self) -> Iterator[None]:
        before = self.scope.may_have_returned
        with suppress(Returned):
            yield
        self.scope.may_have_returned = before

    @contextmanager
    def for_one_command(self, prefix: Mapping[str, Value], where: str) -> Iterator[dict[str, Variable | None]]:
        """Set the variables in front of a function or a built-in command. Yield what will be restored after it."""
        scope = self.scope
        saved: dict[str, Variable | None] = {name: self.variable(name) for name in prefix}
        given = {name: Variable(value, is_exported=True, era=scope.era) for name, value in prefix.items()}
        scope.variables.update(given)
        try:
            yield saved
        finally:
            changed = [name for name in given if name != "@" and scope.variables[name] is not given[name]]
            scope.variables.update({name: old for name, old in saved.items() if old})
            for name in changed:  # whether that lasts depends on how it was changed, and on bash's release
                mark = self.file_context.unknown(f"${name} is set both before and by the command at {where}")
                scope.variables[name] = Variable((Fragment(mark),), is_exported=mark, era=scope.era)

    def set_options(self, words: Sequence[str]) -> None:
        """Follow the options of `set`, or of the shell's own command."""
        for before, word in zip(["", *words], words, strict=False):
            if re.fullmatch(r"[-+]\w*o", before):
                word = before[0] + _LONG_OPTIONS.get(word, "")
            letters = frozenset(word[1:] if re.fullmatch(r"[-+]\w+", word) else "") & {*_LONG_OPTIONS.values()}
            if word.startswith("-") and letters & {"n", "k"}:
                raise refusal(f"the suite does not follow the shell's option {word}")
            if self.unknown_cause and "a" in letters:
                raise refusal(f"whether the script exports all its variables depends on {self.unknown_cause}")
            if not self.unknown_cause:
                self.scope.options = self.scope.options | letters if word[:1] == "-" else self.scope.options - letters

    # Variables

    def unknown(self, reason: str) -> Value:
        return (Fragment(self.file_context.unknown(reason)),)

    def variable(self, name: str) -> Variable:
        """Return a variable as the script or its caller last left it."""
        if name in self.scope.variables:
            return self.scope.variables[name]
        text = self._given.get(name) if name != "@" else None
        if name == "HOME" and self._given.unseen and self._given.inherits(name):
            text = os.environ.get(name)
        if text is None:
            return Variable(None)
        # A variable whose value is not known may not have been handed on at all.
        return Variable(
            (Fragment(text),), is_exported=text != self._given.unseen and (text if is_unknown(text) else True)
        )

    def lookup(self, name: str, *, as_array: bool = False, must_be_set: bool = False) -> Value | None:
        """Return a variable's value. One that the user supplies takes the place of what is not known."""
        value, context, supplied = self.value_in_file(name), self.file_context, self.file_context.supplied
        if not name.isidentifier() or (value is None and not (must_be_set and name in supplied)):
            return value
        reason = context.why_unknown("".join(item.text for item in value)) if value is not None else AT_THE_START
        if name in supplied and reason:
            text = supplied.take(name, None if self.unknown_cause else reason)
            return tuple(map(Fragment, supplied.words(name) if as_array or self.variable(name).is_array else [text]))
        if value and not reason:
            supplied.note_known(name, value[0].text)
            return value
        in_any_case = must_be_set and self.variable(name).may_be_unset
        return tuple(
            replace(item, text=context.asking_for(name, item.text, in_any_case=in_any_case)) for item in value or ()
        )

    def unknowns_in(self, text: str) -> str:
        """Return what is not known of the variables that a piece of the script names."""
        marks = ""
        for brace, name, operation in re.findall(r"\$(\{?)(\w+)(:?[-=+])?", text):
            value = self.lookup(name, must_be_set=not (brace and operation))
            if value is None and not (brace and operation):
                value = (Fragment(self.not_set(name, f"${name} is not set")),)
            marks += "".join(item.text for item in value or ())
        return unknown_part(marks + text)

    def not_set(self, name: str, reason: str) -> str:
        """Return the unknown value of a variable or an argument that has none."""
        if name.isdigit() and (ARGUMENTS in self.file_context.supplied or self.locals or self._has_arguments):
            return self.file_context.unknown(reason)
        return self.file_context.unknown(Wanted(ARGUMENTS if name.isdigit() else name, reason))

    def _supplied_at_the_start(self, name: str) -> Value | None:
        """Return the user's value of a variable that the file leaves to its caller, or of the script's arguments."""
        supplied = self.file_context.supplied
        text = supplied.take(name, AT_THE_START if self._given.is_inherited else "the script is given it")
        value = tuple(map(Fragment, supplied.words(name) if name == ARGUMENTS else [text])) if text else None
        self.scope.variables[name] = Variable(value, is_exported=bool(text), era=self.scope.era)
        return value

    def value_in_file(self, name: str) -> Value | None:
        scope = self.scope
        if name.isdigit() and name != "0":
            arguments = (self.lookup("@") or ())[: int(name)]
            self.file_context.count_work(len(arguments))
            if any(is_unknown(argument.text) for argument in arguments[: int(name) - 1]):  # how many words is that?
                return (Fragment("".join(argument.text for argument in arguments)),)
            return arguments[int(name) - 1 :] or None
        variable = self.variable(name)
        if self._is_overwritten(name, variable):
            return (Fragment(str(scope.overwritten)),)
        if name not in scope.variables:
            if _SET_BY_THE_SHELL.fullmatch(name) and (variable.value is None or name != "HOSTNAME"):
                return self.unknown(f"the shell itself sets ${name}")
            is_left_open = name == ARGUMENTS or (name not in self._given.changes and not self._given.unseen)
            if is_left_open and name in self.file_context.supplied:
                return self._supplied_at_the_start(name)
            if name not in self._given.changes:
                self._looked_up[name] = variable.value is not None
        return variable.value

    def _is_overwritten(self, name: str, variable: Variable) -> bool:
        return variable.era < self.scope.era and name not in _NEVER_OVERWRITTEN and not variable.is_readonly

    def assign(self, name: str, value: Value | None, *, after: Value = (), is_array: bool = False) -> None:
        """Set a variable, or unset it. `after` has the items that an array keeps when more are appended."""
        old = self.variable(name)
        if old.is_readonly:
            raise refusal(
                f"the script changes ${name}, which is read-only, so bash fails there", "take one of the two out"
            )
        self.file_context.count_work(len(value or ()))
        check_command_length(sum(len(item.text) for item in value or ()))
        for item in value or ():
            if len(item.text) <= _LONGEST_SECRET and not is_unknown(item.text):
                remember({name: item.text})
        if value and not is_unknown(value[0].text):
            self.file_context.supplied.note_known(name, value[0].text)
        new = Variable(None, era=self.scope.era)
        if value is not None:
            is_exported = "a" in self.scope.options or old.is_exported
            new = Variable(value, is_exported, is_array or old.is_array, era=self.scope.era)
        new = self.either(name, old, new, self.unknown_cause) if self.unknown_cause else new
        self.scope.variables[name] = replace(new, value=after + (new.value or ())) if after else new

    def either(self, name: str, old: Variable, new: Variable, branch: str) -> Variable:
        """Return a variable that a branch may have changed. Its text stays, so that a server is still seen in it."""
        before = (Fragment(str(self.scope.overwritten)),) if self._is_overwritten(name, old) else old.value or ()
        context, reason = self.file_context, f"${name} depends on {branch}"
        inputs = [  # a value that this same branch has left unknown is asked for only after the branch
            item.text if context.why_unknown(item.text) == known_part(reason) else context.asking_for(name, item.text)
            for item in (*before[-1:], *(new.value or ()))
        ]
        mark = context.unknown(reason + unknown_part("".join(inputs)))
        value = tuple(Fragment(f"{mark}{known_part(item.text)}{mark}") for item in new.value or [Fragment("")])
        is_passed_alike = old.is_exported == new.is_exported and (old.is_array == new.is_array or not new.is_exported)
        is_exported = new.is_exported if is_passed_alike else mark
        is_array = old.is_array and new.is_array
        return Variable(value, is_exported, is_array, new.is_readonly, self.scope.era, may_be_unset=old.value is None)

    def add_doubt(self, name: str, text: str) -> None:
        """Take note that an unknown variable may get a default here, so that what decides that is asked for too."""
        old = self.variable(name)
        if not old.is_array:
            new = replace(old, value=(Fragment(text),), era=self.scope.era)
            self.scope.variables[name] = self.either(name, old, new, self.unknown_cause) if self.unknown_cause else new

    def set_attributes(self, name: str, **attributes: bool) -> None:
        """Change what `Variable` says of a variable beside its value."""
        old = self.variable(name)
        value = self.lookup(name) if self._is_overwritten(name, old) else old.value
        new = replace(old, value=value, era=self.scope.era, **attributes)
        self.scope.variables[name] = (
            self.either(name, old, new, self.unknown_cause) if self.unknown_cause and new != old else new
        )

    def overwrite(self, reason: str) -> None:
        """Make every variable unknown until it is set again."""
        self.scope.overwritten = self.file_context.unknown(reason)
        values = {name: self.variable(name) for name in (*self._given.changes, *self.scope.variables)}
        self.file_context.count_work(len(values))
        self.file_context.earlier[self.scope.overwritten] = {
            name: one.value[0].text
            for name, one in values.items()
            if one.value and not one.is_array and not is_unknown(one.value[0].text)
        }
        self.scope.era += 1

    def change_folder(self, target: str | None, where: str) -> None:
        scope = self.scope
        scope.has_moved = True
        if target and not is_unknown(target) and not self.unknown_cause and (scope.folder or os.path.isabs(target)):
            scope.folder = Path(os.path.normpath((scope.folder or Path()) / target))
            check_entries(len(str(scope.folder)), f"{where}: the folder's path", "characters", 4096)  # as Linux has it
        else:
            scope.folder = None
        value = (Fragment(str(scope.folder)),) if scope.folder else self.unknown(f"{where} changes the folder")
        scope.variables["PWD"] = Variable(value)

    def environment(self, prefix: Mapping[str, Value]) -> Environment:
        """Return the variables that a program gets, with these set in front of it."""
        scope = self.scope
        changes: dict[str, str | None] = {}
        self.file_context.count_work(sum(map(len, scope.variables.maps)) + len(self._given.changes))
        for name, variable in scope.variables.items():
            is_passed = not variable.is_array and variable.is_exported
            if name in _NEVER_PASSED_ON:
                continue
            if isinstance(is_passed, str):
                changes[name] = is_passed
            elif not self._is_overwritten(name, variable):
                changes[name] = variable.value[0].text if is_passed and variable.value else None
            elif is_passed:
                changes[name] = scope.overwritten
        given = self._given.overridden(scope.overwritten) if scope.overwritten else self._given
        return given.changed(changes | {name: value[0].text for name, value in prefix.items() if value})

    def assumptions(self, passed_on: Environment) -> Iterator[str]:
        """Yield what the user should know of how a command with these variables was read."""
        if "@" in self._looked_up:
            yield "read as if the script were given no arguments"
        if unset := [name for name, is_set in self._looked_up.items() if not is_set and name not in ("@", "HOME")]:
            yield f"read with these variables not set: {', '.join(unset[:20])}"
        taken = [name for name, is_set in self._looked_up.items() if is_set and not re.search("HOME|PATH|USER", name)]
        if taken and self._given.is_inherited:
            yield f"read with these variables from your environment: {', '.join(taken[:20])}"
        with_values = [name for name, variable in self.scope.variables.items() if variable.value is not None]
        if kept := [name for name in with_values if name.startswith("VLLM_") and passed_on.changes.get(name) is None]:
            yield f"these variables are not exported, so the server does not get them: {', '.join(kept[:20])}"
