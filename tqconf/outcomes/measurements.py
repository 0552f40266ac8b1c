"""Compare a measurement with its limit, and keep the closest call of each case for the report."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from tqconf.outcomes.errors import Violation


@dataclass
class Notes:
    """What the running case has seen so far."""

    measured: float | None = None
    limit: float | None = None
    closeness: float = -math.inf
    facts: dict[str, str] = field(default_factory=dict)
    speeds: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[float]] = field(default_factory=dict)


_notes = Notes()


def take_notes() -> Notes:
    """Return the running case's notes, and start empty ones."""
    global _notes
    taken, _notes = _notes, Notes()
    return taken


def note(name: str, value: object) -> None:
    """Put a fact that is not judged into the case's result."""
    _notes.facts[name] = str(value)


def note_speed(name: str, value: float) -> None:
    """Put a speed into the case's result, for baselines to compare. Higher must be better."""
    _notes.speeds[name] = float(f"{value:.4g}")


def note_series(name: str, values: Iterable[float]) -> None:
    _notes.series[name] = [float(f"{value:.4g}") for value in values]


def _judge(what: str, value: float, limit: float, symptom: str, hint: str, *, holds: bool, closeness: float) -> None:
    if not holds:
        message = f"{what} {value:.4g}, limit {limit:.4g}" + (f"; {hint}" if hint else "")
        raise Violation(symptom, message, value, limit)
    closeness = 0 if value == limit else closeness  # an exact count is no close call
    if closeness > _notes.closeness:
        _notes.measured, _notes.limit, _notes.closeness = value, limit, closeness


def assert_at_most(what: str, value: float, limit: float, symptom: str = "mismatch", hint: str = "") -> None:
    """Raise a Violation if the value is above the limit, or NaN."""
    _judge(what, value, limit, symptom, hint, holds=value <= limit, closeness=value / limit if limit else 0)


def assert_at_least(what: str, value: float, limit: float, symptom: str = "mismatch", hint: str = "") -> None:
    _judge(what, value, limit, symptom, hint, holds=value >= limit, closeness=limit / value if value else 0)


def assert_within(what: str, value: float, expected: float, margin: float, symptom: str = "mismatch") -> None:
    hint = f"expected {expected:.4g}"
    assert_at_most(what, value, expected + margin, symptom, hint)
    assert_at_least(what, value, expected - margin, symptom, hint)
