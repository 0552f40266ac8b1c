"""See through the programs that only start another one, such as `env`, `sudo` and `numactl`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from tqconf.recipes.launch_files.context import known_part
from tqconf.recipes.launch_files.environment import Environment

SETTING = re.compile(r"(\w+)=(.*)", re.DOTALL)
_NOT_NEEDED = ("exec", "command", "nohup", "env", "time", "setsid")  # the suite starts a server without these
_SCHEDULING = ("nice", "ionice", "chrt", "taskset", "numactl", "stdbuf", "timeout")
_OF_SCHEDULING = re.compile(r"-.+|[\d,.-]+[smhd]?|0x\w+|all|L|(SIG)?(TERM|INT|KILL)")


@dataclass
class Wrappers:
    """The known wrappers at the start of a command."""

    length: int = 0  # in words
    not_needed: int = 0  # how many of the first words the suite can leave out, once it has their variables
    keeps: list[str] | None = None  # the only variables that get through; None for all
    changes: dict[str, str | None] = field(default_factory=dict)

    def passed_on(self, environment: Environment) -> Environment:
        """Return the variables that the wrapped program gets."""
        if self.keeps is not None:
            environment = Environment({name: environment.get(name) for name in self.keeps})
        return environment.changed(self.changes)


def program_name(word: str) -> str:
    return PurePath(known_part(word)).name


def wrappers_of(words: Sequence[str]) -> Wrappers:
    found = Wrappers()
    while found.length < len(words):
        name = program_name(words[found.length])
        longer = replace(found, length=found.length + 1, changes=dict(found.changes))
        if name == "env":
            _read_env(words, longer)
        elif name == "sudo":
            _read_sudo(words, longer)
        elif name in _SCHEDULING:
            while longer.length < len(words) and _OF_SCHEDULING.fullmatch(words[longer.length]):
                longer.length += 1
        elif name not in _NOT_NEEDED:
            break
        if longer.length >= len(words) or words[longer.length].startswith("-"):  # an option that is not known here
            break
        if name in _NOT_NEEDED and found.not_needed == found.length:
            longer.not_needed = longer.length
        found = longer
    return found


def _read_env(words: Sequence[str], found: Wrappers) -> None:
    while found.length < len(words) - 1:
        word = words[found.length]
        if word in ("-", "-i", "--ignore-environment"):
            found.keeps, found.changes = [], {}
        elif word in ("-u", "--unset"):
            found.length += 1
            found.changes[words[found.length]] = None
        elif attached := re.fullmatch(r"(?:-u|--unset=)(\w+)", word):
            found.changes[attached[1]] = None
        elif word != "--":
            break
        found.length += 1
    _read_settings(words, found)


def _read_sudo(words: Sequence[str], found: Wrappers) -> None:
    keeps_all, kept = False, []
    while found.length < len(words) - 1:
        word = words[found.length]
        if word.startswith("--preserve-env="):
            kept += word.partition("=")[2].split(",")
        elif re.fullmatch(r"-[EHn]+[ug]?|-[ug]|--(preserve-env|non-interactive|user(=.+)?)?", word):
            keeps_all = keeps_all or word == "--preserve-env" or bool(re.match(r"-[Hn]*E", word))
            found.length += bool(re.fullmatch(r"-[EHn]*[ug]|--user", word))
        else:
            break
        found.length += 1
    if not keeps_all:
        found.keeps = [name for name in kept if found.keeps is None or name in found.keeps]
        found.changes = {name: value for name, value in found.changes.items() if name in kept}
    _read_settings(words, found)


def _read_settings(words: Sequence[str], found: Wrappers) -> None:
    while found.length < len(words) and (setting := SETTING.fullmatch(words[found.length])):
        found.changes[setting[1]] = setting[2]
        found.length += 1
