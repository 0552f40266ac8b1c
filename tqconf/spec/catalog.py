"""Load the requirements and the known faults of `fixtures/`."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

import pydantic
import yaml

from tqconf.paths import FIXTURES

T = TypeVar("T")
ANY_ENGINE = "any"


@dataclass(frozen=True)
class Requirement:
    """One entry of fixtures/requirements.yaml, whose head explains the fields."""

    id: str
    must: str
    reason: str
    optional: bool = False
    only_with: tuple[str, ...] = ()
    leads: bool = False
    shows_quantization: bool = False


@dataclass(frozen=True)
class FailurePattern:
    """One way in which a case shows a fault. A field that is left out matches anything."""

    symptom: str
    requirement: str | None = None
    message: str = ""  # a regular expression

    def matches(self, requirement: str, symptom: str, message: str) -> bool:
        says_so = re.search(self.message, message) is not None
        return says_so and self.symptom == symptom and self.requirement in (None, requirement)


@dataclass(frozen=True)
class Fault:
    """One entry of fixtures/faults.yaml, whose head explains the fields."""

    slug: str
    summary: str
    workaround: str
    users_see: str = ""
    link: str = ""
    patch: str = ""  # the name of a file in fixtures/patches/
    at_fault: str = ""  # FILE::FUNCTION
    open_issue: str = ""
    fixed_in: str = ""
    seen_as: tuple[FailurePattern, ...] = ()
    log: tuple[tuple[str, ...], ...] = ()
    log_frame: str | None = None
    log_after: str | None = None
    log_is_vague: bool = False
    first_error: str | None = None  # a regular expression
    figure: str | None = None  # a regular expression
    any_cache: bool = False
    of_the_machine: bool = False  # so it says nothing about the build
    case: str | None = None
    target: str | None = None
    only_with: tuple[str, ...] = ()
    depends_on: str = ""
    kind: Literal["fault", "echo", "benign"] = "fault"
    engine: str = "vllm"

    @property
    def blames_turboquant(self) -> bool:
        return self.kind == "fault" and self.engine == Fault.engine and not self.any_cache

    def can_be_in(self, engine: str | None) -> bool:
        return ANY_ENGINE in (engine, self.engine) or engine == self.engine


@cache
def load_fixture(name: str) -> Any:
    return yaml.safe_load((FIXTURES / f"{name}.yaml").read_text(encoding="utf-8"))


def load_entries(fixture: str, kind: type[T], key: str) -> dict[str, T]:
    """Return a fixture's entries as instances of `kind`, each with its name in the field `key`."""
    adapter = pydantic.TypeAdapter(kind)
    return {name: adapter.validate_python({key: name, **entry}) for name, entry in load_fixture(fixture).items()}


@cache
def requirements() -> dict[str, Requirement]:
    return load_entries("requirements", Requirement, key="id")


@cache
def faults() -> dict[str, Fault]:
    fixtures = ("faults", "log-faults", "fork-faults")
    return {slug: fault for name in fixtures for slug, fault in load_entries(name, Fault, key="slug").items()}


def known_fault(requirement: str, symptom: str, message: str, engine: str) -> str | None:
    """Return the slug of the first fault of this engine that fails a case in this way."""
    for fault in faults().values():
        if fault.can_be_in(engine) and any(pattern.matches(requirement, symptom, message) for pattern in fault.seen_as):
            return fault.slug
    return None
