"""The values that the user gives with --tq-set, where a launch file cannot give them."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tqconf.report.model import OpenQuestion
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import HIDDEN, redact, remember
from tqconf.text.secret_patterns import is_secret
from tqconf.text.user_files import one_line

OPTION = "--tq-set"
ARGUMENTS = "@"  # the name of the script's arguments
PLACEHOLDER = "..."
AT_THE_START = "the file is started with it"
# A name is a variable's, or an expansion as the file spells it, such as $(nproc).
_SETTING = re.compile(r"([A-Za-z_][\w.-]*|@|\$\(.*?\)|\$\{.*?\}|`.*?`|\$\W)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Wanted:
    """A value that the user can supply."""

    name: str
    reason: str
    earlier: str | None = None  # what it was before something that is not at hand may have changed it
    is_variable: bool = True

    @property
    def setting(self) -> str:
        filled_in = f"{self.name}={self.earlier}"
        can_be_shown = self.earlier is not None and redact(filled_in) == filled_in
        return filled_in if can_be_shown else f"{self.name}={PLACEHOLDER}"


def is_name(name: str) -> bool:
    """Tell whether a value can be supplied under this name."""
    found = _SETTING.fullmatch(f"{name}=")
    return found is not None and found[1] == name and name.isprintable()


def as_options(settings: Iterable[str]) -> list[str]:
    return [f"{OPTION}={setting}" for setting in settings]


def _by_reason(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Return a line for each reason, with the names that it holds for."""
    names: dict[str, dict[str, None]] = {}
    for name, reason in pairs:
        names.setdefault(reason, {})[name] = None
    return [f"{', '.join(names[reason])} ({one_line(reason)})" for reason in names]


class SuppliedValues:
    """The user's values, and what each has stood for in one pass over a file. An empty one counts as not set."""

    def __init__(self, settings: Sequence[str] = ()) -> None:
        self.settings = tuple(settings)
        self.values: dict[str, str] = {}
        for setting in settings:
            if not (found := _SETTING.fullmatch(setting)):
                raise BadInput(f"{OPTION} takes NAME=VALUE, or {ARGUMENTS}=WORDS for a script's arguments")
            # Commands that are printed repeat the value as they would a flag's, unless it seems to be a secret.
            remember({found[1]: found[2]} | ({} if is_secret(found[1]) else {OPTION: found[2]}))
            self.values[found[1]] = found[2]
        if left := [name for name, value in self.values.items() if value == PLACEHOLDER or HIDDEN in value]:
            raise BadInput(f"{OPTION} still has a placeholder for {', '.join(left)}: write the value, or nothing")
        self._stood_for: dict[str, dict[str, None]] = {}
        self._overruled: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def over(self, variables: dict[str, str]) -> dict[str, str]:
        """Return the variables that a file is started with, with the user's values in their places."""
        return {name: value for name, value in (variables | self.values).items() if value or name not in self}

    def take(self, name: str, in_place_of: str | None) -> str:
        """Return a value. `in_place_of` says what it stands for, and is None where that has no lasting effect."""
        is_no_change = in_place_of == AT_THE_START and not self.values[name]
        self._stood_for.setdefault(name, {}).update({in_place_of: None} if in_place_of and not is_no_change else {})
        return self.values[name]

    def words(self, name: str) -> list[str]:
        """Return a value as the items of an array."""
        try:
            return shlex.split(self.values[name])
        except ValueError as error:
            raise BadInput(f"{OPTION} {name} is a list of words, and has {str(error).lower()}") from None

    def note_known(self, name: str, text: str) -> None:
        """Take note that the file itself has a value for this name."""
        if self.values.get(name) and self.values[name] != text:
            self._overruled.add(name)

    def is_unused(self, name: str) -> bool:
        return name not in self._stood_for

    def without_effect(self, texts: Iterable[str]) -> dict[str, str]:
        """Return the names whose values cannot matter to files with these texts, each with what to tell the user."""
        whole = " ".join(" ".join(texts).replace("\\\n", " ").replace("$$", "$").split())
        found = {}
        for name in filter(self.is_unused, self.values):
            if name in self._overruled:
                found[name] = f"the file itself sets {name}, so {OPTION} changes nothing: drop it, or edit the file"
            elif name == ARGUMENTS or not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", whole):
                what = "arguments" if name == ARGUMENTS else name
                found[name] = f"the file uses no {what}, so {OPTION} changes nothing: correct it, or drop it"
        return found

    def notes(self) -> Iterator[str]:
        pairs = ((name, thing) for name, things in self._stood_for.items() for thing in things)
        yield from (f"read with your value of {line}" for line in _by_reason(pairs))

    def questions(self) -> Iterator[OpenQuestion]:
        for name, things in self._stood_for.items():
            if len(things) > 1:
                found = f"Your value of {name} stood for several, which may differ: {'; '.join(things)}."
                yield OpenQuestion(found, "write those values into a copy of the file")


def request_for(wanted: Sequence[Wanted], others: str | None, command: Sequence[str]) -> str:
    """Return the lines that name each unknown value, and the command that supplies them all.

    `others` says what is unknown beside them, and cannot be supplied.
    """
    lines = ["the server depends on values that the file cannot give:"]
    lines += [f"  {line}" for line in _by_reason((one.name, one.reason) for one in wanted)]
    lines += [one_line(f"This has to be written out in the file: {others}")] if others else []
    settings = {one.name: one.setting for one in wanted}.values()
    if any(setting.endswith(PLACEHOLDER) for setting in settings):
        lines.append(
            f"In place of each {PLACEHOLDER} write the value after that line or branch, or nothing if there is none."
        )
    if not all(setting.endswith(PLACEHOLDER) for setting in settings):
        lines.append("A value that is filled in is the one from before that line. Correct it if the line changes it.")
    lines.append(f"  {shlex.join([*command, *as_options(settings)])}")
    return "\n".join(lines)
