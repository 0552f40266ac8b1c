"""What all engines' recipes have in common. A subclass knows one engine's flags."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, TypeVar

from tqconf.canaries import Canary
from tqconf.outcomes import BadInput
from tqconf.report.secrets import remember

R = TypeVar("R", bound="Recipe")
Flag = tuple[str, ...]  # its name, then its values


def starts_container(launch: Sequence[str]) -> bool:
    return bool(launch) and Path(launch[0]).name in ("docker", "podman")


@dataclass(frozen=True)
class Recipe(ABC):
    """Two recipes are equal if they start the same server."""

    name: str = field(compare=False)
    model: str | Canary
    flags: tuple[Flag, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    launch: tuple[str, ...] = ()  # the words before the flags; none for the vLLM of this Python
    geometry: str | None = field(default=None, compare=False)  # of fixtures/models.yaml
    untested: tuple[str, ...] = field(default=(), compare=False)  # what a canary run leaves out

    ALIASES: ClassVar[dict[str, str]]
    BOUND_TO_MODEL: ClassVar[str]  # a pattern for the flags that suit only the real model and its memory
    CHAT_ONLY: ClassVar = False

    @classmethod
    def parse_flags(cls, words: Sequence[str]) -> tuple[Flag, ...]:
        flags: list[list[str]] = []
        for word in words:
            if found := re.fullmatch(r"(--?[A-Za-z][\w-]*)(\.[\w.-]+)?(?:=(.*))?", word, re.DOTALL):
                name = found[1].replace("_", "-")
                flags.append([cls.ALIASES.get(name, name) + (found[2] or ""), *filter(None, [found[3]])])
            elif flags:
                flags[-1].append(word)
            else:
                raise BadInput(f"{word!r} stands where a flag should")
        return tuple(map(tuple, flags))

    def value(self, name: str) -> str | None:
        """Of the last such flag: empty for a switch, and None if it is absent."""
        return next((" ".join(flag[1:]) for flag in reversed(self.flags) if flag[0] == name), None)

    def number(self, name: str) -> int | None:
        """vLLM reads 32k as 32,000 and 32K as 32,768."""
        found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", self.value(name) or "")
        units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
        return int(float(found[1]) * units[found[2]]) or None if found else None

    def without(self: R, *names: str) -> R:
        return replace(self, flags=tuple(flag for flag in self.flags if flag[0].partition(".")[0] not in names))

    def with_flags(self: R, *words: str) -> R:
        new = self.parse_flags(words)
        kept = [flag for flag in self.flags if flag[0] not in (other[0] for other in new)]
        return replace(self, flags=tuple(sorted([*kept, *new], key=lambda flag: flag[0])))

    def renamed(self: R, name: str) -> R:
        return replace(self, name=name)

    def remember_secrets(self) -> None:
        remember(dict(self.environment) | {flag[0]: flag[-1] for flag in self.flags if flag[1:]})
        remember(dict(word.split("=", 1) for word in self.launch if "=" in word))

    @property
    def words(self) -> list[str]:
        return [word for flag in self.flags for word in flag]

    @property
    def canary(self) -> Canary | None:
        return self.model if isinstance(self.model, Canary) else None

    @property
    def features(self) -> frozenset[str]:
        """Which of the needs in `setups.FEATURES` its server meets."""
        return frozenset()

    def _on(self: R, canary: Canary, *also_untested: str) -> R:
        dropped = [flag[0] for flag in self.flags if re.fullmatch(self.BOUND_TO_MODEL, flag[0].partition(".")[0])]
        kept = self.without(*(name.partition(".")[0] for name in dropped))
        return replace(kept, model=canary, untested=(*dropped, *also_untested))

    @property
    @abstractmethod
    def cache(self) -> str | None:
        """The cache type that it asks for, such as 4bit_nc or q4_0. None is the default, unquantized one."""

    @property
    @abstractmethod
    def speculation(self) -> str | None: ...

    @property
    @abstractmethod
    def drafts(self) -> int: ...

    @property
    @abstractmethod
    def context(self) -> int | None: ...

    @property
    @abstractmethod
    def chunk(self) -> int:
        """The most prompt tokens in one step."""

    @abstractmethod
    def control(self: R) -> R:
        """The same with an unquantized cache."""

    @abstractmethod
    def without_speculation(self: R) -> R: ...

    @abstractmethod
    def on_canary(self: R) -> R:
        """The same with a canary in place of its model."""

    @abstractmethod
    def model_words(self, canary_folder: Path | None) -> list[str]: ...
