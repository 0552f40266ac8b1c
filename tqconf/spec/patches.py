"""Load the patches of `fixtures/patches/`: our own small edits, each of which mends known faults of vLLM."""

import hashlib
from dataclasses import dataclass
from functools import cache

import pydantic
import tomlkit

from tqconf.paths import FIXTURES
from tqconf.spec.catalog import faults


class StaleEdit(Exception):
    """The build does not have the text that an edit replaces."""


@dataclass(frozen=True)
class Edit:
    """Replace `old` by `new`. A longer passage is named by its two ends and its checksum, and so is not quoted."""

    file: str  # within the package
    old: str
    new: str
    everywhere: bool = False  # otherwise `old` must occur once
    through: str = ""  # the passage goes on from `old` to the end of this text
    checksum: str = ""  # of that passage, so that no code is dropped unseen

    def apply(self, text: str) -> str:
        found = text.count(self.old)
        if found == 0 or (found > 1 and not self.everywhere):
            raise StaleEdit(f"{self.file} has {self.old.strip()!r} {found} times")
        if not self.through:
            return text.replace(self.old, self.new)
        before, _, rest = text.partition(self.old)
        middle, end, after = rest.partition(self.through)
        checksum = hashlib.sha256((self.old + middle + end).encode()).hexdigest()[:8]
        if checksum != self.checksum:
            raise StaleEdit(f"{self.file} has other code after {self.old.strip()!r} (checksum {checksum})")
        return before + self.new + after


@dataclass(frozen=True)
class VllmPatch:
    """One file of fixtures/patches/. `title` and `reason` are its commit message."""

    name: str
    title: str
    reason: str
    edits: tuple[Edit, ...]

    @property
    def paragraphs(self) -> list[str]:
        return [" ".join(paragraph.split()) for paragraph in self.reason.split("\n\n")]

    @property
    def mends(self) -> list[str]:
        return [fault.slug for fault in faults().values() if fault.patch == self.name]


@cache
def patches() -> dict[str, VllmPatch]:
    """Return the patches in the order of their faults. None needs another, and no two edit the same line."""
    adapter = pydantic.TypeAdapter(VllmPatch)

    def load(name: str) -> VllmPatch:
        text = (FIXTURES / "patches" / f"{name}.toml").read_text(encoding="utf-8")
        return adapter.validate_python({"name": name, **tomlkit.parse(text).unwrap()})

    return {fault.patch: load(fault.patch) for fault in faults().values() if fault.patch}
