"""A server's command-line flags, whichever engine they are for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tqconf.text.bad_input import BadInput

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<field>\.[\w.-]+\+?)?(?:=(?P<value>.*))?", re.DOTALL)
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def is_flag(word: str) -> bool:
    return _FLAG.fullmatch(word) is not None


@dataclass(frozen=True)
class Flags:
    items: tuple[tuple[str, ...], ...] = ()  # each is a flag's name, then its values

    @classmethod
    def parse(cls, words: Sequence[str], aliases: Mapping[str, str]) -> "Flags":
        items: list[list[str]] = []
        for word in words:
            if flag := _FLAG.fullmatch(word):
                name = flag["name"].replace("_", "-")
                items.append([aliases.get(name, name) + (flag["field"] or "")])
                items[-1] += [flag["value"]] if flag["value"] else []
            elif items:
                items[-1].append(word)
            else:
                raise BadInput(f"{word!r} stands where a flag should")
        return cls(tuple(map(tuple, items)))

    @property
    def names(self) -> list[str]:
        return [item[0] for item in self.items]

    @property
    def words(self) -> list[str]:
        return [word for item in self.items for word in item]

    @cached_property
    def _last_values(self) -> dict[str, str]:
        return {item[0]: " ".join(item[1:]) for item in self.items}

    def __contains__(self, name: str) -> bool:
        return name in self._last_values

    def value(self, name: str) -> str | None:
        """Return the value of the last flag with this name: empty for a switch, and None if there is no such flag."""
        return self._last_values.get(name)

    def switch(self, name: str) -> bool | None:
        """Tell whether `--name` or `--no-name` comes last. None if there is neither."""
        spellings = {name: True, f"--no-{name[2:]}": False}
        return next((spellings[given] for given in reversed(self.names) if given in spellings), None)

    def number(self, name: str) -> int | None:
        """Return a flag's value if it is a positive number. As in vLLM, 32k is 32,000 and 32K is 32,768."""
        found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kKmM]?)", self.value(name) or "")
        return (int(float(found[1]) * _UNITS[found[2]]) or None) if found else None
