"""The speeds that a build has to reach: the suite's own floors, and over them a runner's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pydantic
import tomlkit

from tqconf.paths import FIXTURES
from tqconf.selection import ARCHITECTURES
from tqconf.userfiles import SCHEMA, Section, parse_toml, read_text, replace_file, spelled, validate

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class _Ratios(Section):
    store_over_copy: Positive | None = None
    decode_over_copy: Positive | None = None
    over_control: Positive | None = None


class SpeedFloor(Section):
    card: str
    recipe: str
    workload: str
    tokens_per_second: Positive
    source: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return _key(self.card, self.recipe, self.workload)


class _FloorsFile(Section):
    ratios: dict[str, _Ratios] = {}  # noqa: RUF012
    speeds: list[SpeedFloor] = []  # noqa: RUF012

    @pydantic.field_validator("ratios")
    @classmethod
    def _known_architectures(cls, ratios: dict[str, _Ratios]) -> dict[str, _Ratios]:
        if unknown := [name for name in ratios if name.lower() not in ("default", *ARCHITECTURES)]:
            raise ValueError(f"unknown key {unknown[0]!r}; choose default or {', '.join(ARCHITECTURES)}")
        return {name.lower(): value for name, value in ratios.items()}


def _key(card: str, recipe: str, workload: str) -> tuple[str, ...]:
    """A card's name counts without its maker's, and in any letter case."""
    card = re.sub(r"\b(nvidia|geforce|gpu)\b", "", card.lower())
    return " ".join(card.split()), recipe.lower(), workload.lower()


def _load(path: Path) -> _FloorsFile:
    return validate(_FloorsFile, parse_toml(read_text(path), path).unwrap(), path)


@dataclass(frozen=True)
class Floors:
    files: tuple[_FloorsFile, ...]  # the first that has an entry counts
    arch: str

    @classmethod
    def load(cls, own: Path | None, arch: int | None) -> "Floors":
        return cls(tuple(map(_load, filter(None, [own, FIXTURES / "floors.toml"]))), f"sm{arch}")

    def ratio(self, name: str) -> float:
        found = (getattr(file.ratios.get(key), name, None) for file in self.files for key in (self.arch, "default"))
        return float(next(filter(None, found)))

    def speed(self, card: str, recipe: str, workload: str) -> SpeedFloor | None:
        key = _key(card, recipe, workload)
        return next((floor for file in self.files for floor in file.speeds if floor.key == key), None)


def check_floors(path: Path) -> None:
    if path.exists():
        _load(path)


def record_floors(path: Path, floors: Iterable[SpeedFloor]) -> None:
    """Other entries, and all comments, stay as they are."""
    document = parse_toml(read_text(path) if path.exists() else f"schema = {SCHEMA}\n", path)
    keys = [floor.key for floor in validate(_FloorsFile, document.unwrap(), path).speeds]
    tables = document.setdefault(spelled(document, "speeds"), tomlkit.aot())
    for floor in floors:
        if floor.key in keys:
            table = tables[keys.index(floor.key)]
            table.update({spelled(table, name): getattr(floor, name) for name in ("tokens_per_second", "source")})
        else:
            tables.append(floor.model_dump())
    replace_file(path, tomlkit.dumps(document))
