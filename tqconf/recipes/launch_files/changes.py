"""Write a change of a recipe as a diff of the user's own file."""

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tqconf.recipes.launch_files.context import LaunchFileContext
from tqconf.recipes.launch_files.formats import choose, servers_in_file
from tqconf.recipes.launch_files.launch import Launch, WrittenFlag, launch_of
from tqconf.recipes.launch_files.places import assignment
from tqconf.recipes.launch_files.yaml_tree import InList
from tqconf.servers.engines.base import Recipe
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import HIDDEN, redact, remember
from tqconf.text.secret_patterns import is_secret

Item = tuple[str, ...]
_LINE = r".*\n|.+"
_VALUES_BELOW_A_FLAG = re.compile(
    r"""(?m)^(?P<line>(?P<lead>[ \t]*(- )?)["']?(?P<flag>--[\w-]+)["']?,?[ \t]*\n)"""
    r"""(?P<values>((?P=lead)(?![ \t]*["']?-).+\n?)+)"""
)


@dataclass(frozen=True)
class _Difference:
    added: list[Item]
    replaced: list[Item]  # with their new values
    dropped: list[str]
    variables: dict[str, str]


class _CannotEdit(Exception):
    """The file has no place where this change could be written."""


def _difference(launch: Launch, changed: Recipe) -> _Difference:
    old, new = ({item[0]: item for item in recipe.flags.items} for recipe in (launch.recipe, changed))
    had = dict(launch.recipe.environment) | dict(launch.variables)
    return _Difference(
        added=[item for name, item in new.items() if name not in old],
        replaced=[item for name, item in new.items() if old.get(name, item) != item],
        dropped=[name for name in old if name not in new],
        variables={name: value for name, value in changed.environment if had.get(name) != value},
    )


def _spelling(launch: Launch, item: Item) -> list[str]:
    """Spell a flag as people do: one that sets a field has its short name, as in -cc.cudagraph_mode=NONE."""
    name, dot, field = item[0].partition(".")
    if not dot or len(item) != 2 or launch.format == "config":
        return list(item)
    aliases = launch.recipe.engine.aliases
    short = next((alias for alias in aliases if aliases[alias] == name and not alias.startswith("--")), name)
    return [f"{short}.{field}={item[1]}"]


def _edited(launch: Launch, path: Path, edit: Callable[[str], str]) -> Launch:
    """Change one of the files, and read them all again."""
    file_context = LaunchFileContext(launch.path, {**launch.files, path: edit(launch.files[path])}, launch.supplied)
    kind, servers = servers_in_file(file_context)
    return launch_of(file_context, kind, choose(servers, launch.service, "--service"), launch.service)


def _with_flag(launch: Launch, item: Item) -> Launch:
    words = _spelling(launch, item)
    if add_flag := launch.server.add_flag:
        return _edited(launch, launch.path, lambda text: add_flag(text, words))
    if not launch.server.arguments:
        raise _CannotEdit
    last = launch.server.arguments[-1]
    if not (place := last.place if isinstance(last.place, InList) else last.used_at):
        raise _CannotEdit
    return _edited(launch, place.file.path, lambda text: place.followed_by(text, words))


def _without(launch: Launch, flag: WrittenFlag) -> Launch:
    places = [word.place for word in flag.words if word.place]
    if not places or len(places) < len(flag.words):
        raise _CannotEdit

    def edit(text: str) -> str:
        for place in reversed(places):  # from the end, so that the earlier ones stay where they are
            text = place.without(text)
        return text

    return _edited(launch, places[0].file.path, edit)


def _written(launch: Launch, name: str) -> list[WrittenFlag]:
    return [flag for flag in launch.written if flag.item[0] == name]


def _with_value(launch: Launch, item: Item) -> Launch:
    flag = _written(launch, item[0])[-1]
    if len(item) == len(flag.item) == 2 and flag.words and (place := flag.words[-1].place):
        word = item[1] if len(flag.words) == 2 else f"{flag.words[0].text.partition('=')[0]}={item[1]}"
        return _edited(launch, place.file.path, lambda text: place.replaced(text, word))
    return _with_flag(_without(launch, flag) if flag.words else launch, item)


def _with_variable(launch: Launch, name: str, value: str) -> Launch:
    if not (add_variable := launch.server.add_variable):
        raise _CannotEdit
    return _edited(launch, launch.path, lambda text: add_variable(text, name, value))


def _applied(launch: Launch, changed: Recipe, difference: _Difference) -> Launch:
    original = launch
    for item in difference.added:
        launch = _with_flag(launch, item)
    for item in difference.replaced:
        launch = _with_value(launch, item)
    for name in difference.dropped:
        for _ in _written(launch, name):
            launch = _without(launch, next(reversed(_written(launch, name)), WrittenFlag((), [])))
    for name, value in difference.variables.items():
        launch = _with_variable(launch, name, value)

    def rest(one: Launch) -> tuple[object, ...]:
        """Return what must not change, with the flags that a recipe leaves to the suite, such as --port."""
        others = [flag.item for flag in one.written if flag.item[0] not in one.recipe.flags]
        return one.recipe.engine, one.image, one.server.program, others

    is_as_asked = _difference(launch, changed) == _Difference([], [], [], {})
    if (
        not is_as_asked
        or launch.variables != {**original.variables, **difference.variables}
        or rest(launch) != rest(original)
    ):
        raise _CannotEdit
    return launch


def _hidden(text: str) -> str:
    """Redact a file, also where a secret stands on a line of its own below its flag, as in a YAML list."""

    def hide(found: re.Match[str]) -> str:
        values = re.sub(r"(?m)^([ \t]*(- )?).+", rf"\1{HIDDEN}", found["values"])
        return found["line"] + values if is_secret(found["flag"]) else found[0]

    return redact(_VALUES_BELOW_A_FLAG.sub(hide, text))


def _unified(old: str, new: str, name: str, context: int) -> str:
    lines = difflib.unified_diff(re.findall(_LINE, old), re.findall(_LINE, new), name, name, n=context)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _diff(path: Path, old: str, new: str) -> str:
    """Return a file's diff with as much context as has no secret in it, so that `patch` can still apply it."""
    name = os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
    hidden = _hidden(old), _hidden(new)
    for context in (2, 1):
        if (diff := _unified(*hidden, name, context)) == _unified(old, new, name, context):
            return diff
    return _unified(*hidden, name, 0)


def _in_words(launch: Launch, difference: _Difference) -> Iterator[str]:
    for name in difference.dropped:
        yield f"drop {name}"
    for item in difference.replaced:
        yield f"change to {shlex.join(_spelling(launch, item))}"
    for item in difference.added:
        yield f"add {shlex.join(_spelling(launch, item))}"
    for name, value in difference.variables.items():
        yield f"set the variable {assignment(name, value)}"


def describe_change(launch: Launch, changed: Recipe) -> str:
    """Return a unified diff that gives the user's file the flags and the new variables of `changed`.

    The changed text is read again, and must come to that recipe. If it does not, or if the file is a log, the result
    is a line for each flag and variable in place of a diff. It is empty if nothing differs.
    """
    difference = _difference(launch, changed)
    remember(difference.variables)
    try:
        after = _applied(launch, changed, difference).files
    except (_CannotEdit, BadInput):
        after = {}
    diffs = [_diff(path, text, after[path]) for path, text in launch.files.items() if after.get(path, text) != text]
    return redact("".join(diffs).removesuffix("\n") or "\n".join(_in_words(launch, difference)))
