"""The requirements and known faults in `fixtures/`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import pydantic
import pytest
import yaml

from tqconf.paths import FIXTURES


@dataclass(frozen=True)
class Requirement:
    id: str
    must: str
    reason: str
    optional: bool = False  # a clear refusal is `unsupported`, not a failure
    only_with: Sequence[str] = ()  # what a recipe must have to reach it


@dataclass(frozen=True)
class Sighting:
    """One way in which a fault shows. A field that is None matches anything."""

    symptom: str
    requirement: str | None = None
    message: str | None = None  # a regular expression

    def matches(self, requirement: str, symptom: str, message: str) -> bool:
        return (
            self.symptom == symptom
            and self.requirement in (None, requirement)
            and (self.message is None or re.search(self.message, message) is not None)
        )


@dataclass(frozen=True)
class Fault:
    """The head of fixtures/faults.yaml explains the fields."""

    slug: str
    summary: str
    workaround: str
    link: str = ""
    seen_as: tuple[Sighting, ...] = ()
    log: tuple[tuple[str, ...], ...] = ()
    log_frame: str | None = None
    log_after: str | None = None
    case: str | None = None
    target: str | None = None
    only_with: tuple[str, ...] = ()
    kind: Literal["fault", "echo", "benign"] = "fault"


@cache
def load_fixture(name: str) -> Any:
    return yaml.safe_load((FIXTURES / f"{name}.yaml").read_text(encoding="utf-8"))


@cache
def requirements() -> dict[str, Requirement]:
    return {id: Requirement(id, **entry) for id, entry in load_fixture("requirements").items()}


@cache
def faults() -> dict[str, Fault]:
    known = load_fixture("faults") | load_fixture("fork-faults")
    entries = {slug: {"slug": slug, **entry} for slug, entry in known.items()}
    return pydantic.TypeAdapter(dict[str, Fault]).validate_python(entries)


def known_fault(requirement: str, symptom: str, message: str) -> str | None:
    """The slug of the fault that fails in this way."""
    for fault in faults().values():
        if any(way.matches(requirement, symptom, message) for way in fault.seen_as):
            return fault.slug
    return None


def requirement(id: str) -> pytest.MarkDecorator:
    """Cite the one requirement that a case tests."""
    return pytest.mark.requirement(requirements()[id].id)
