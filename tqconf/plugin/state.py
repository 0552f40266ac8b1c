"""What the parts of the plugin share within one process."""

from dataclasses import dataclass, field

import pytest

from tqconf.selection import Selection
from tqconf.target import Target


@dataclass
class Findings:
    """What only a process that collects and runs cases learns. Under xdist, workers send it to the controller."""

    cases: dict[str, str | None] = field(default_factory=dict)  # id: requirement
    left_out: dict[str, str] = field(default_factory=dict)  # id: reason
    deselected: int = 0
    subject: dict[str, str] = field(default_factory=dict)


@dataclass
class Run:
    target: Target
    selection: Selection
    findings: Findings = field(default_factory=Findings)
    context_lost: bool = False  # a kernel's error leaves the CUDA context unusable for good


RUN = pytest.StashKey[Run]()


def requirement_of(item: pytest.Item) -> str:
    (marker,) = item.iter_markers("requirement")
    return str(marker.args[0])
