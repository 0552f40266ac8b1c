"""What the parts of the plugin share within one process."""

from dataclasses import dataclass, field

import pytest

from tqconf.cards import Card
from tqconf.floors import Floors
from tqconf.report.baseline import Baseline
from tqconf.selection import Selection
from tqconf.serving.setups import Setup
from tqconf.target import Target


@dataclass
class Findings:
    """What only a process that collects and runs cases learns. Under xdist, workers send it to the controller."""

    cases: dict[str, str | None] = field(default_factory=dict)  # id: requirement
    left_out: dict[str, str] = field(default_factory=dict)  # id: reason
    deselected: int = 0
    not_selected: list[str] = field(default_factory=list)
    subject: dict[str, str] = field(default_factory=dict)


@dataclass
class Run:
    target: Target
    selection: Selection
    cards: list[Card]  # the target's and its like, for `-n` to spread over
    setups: list[Setup]
    floors: Floors
    baseline: Baseline | None
    findings: Findings = field(default_factory=Findings)
    context_lost: bool = False  # a kernel's error leaves the CUDA context unusable for good


RUN = pytest.StashKey[Run]()


def requirement_of(item: pytest.Item) -> str:
    (marker,) = item.iter_markers("requirement")
    return str(marker.args[0])


def setup_of(item: pytest.Item) -> Setup | None:
    """The server that an end-to-end case runs on."""
    setup: Setup | None = getattr(getattr(item, "callspec", None), "params", {}).get("served")
    return setup


def needs_of(node: pytest.Item) -> list[str]:
    gpu = ["gpu"] if node.get_closest_marker("gpu") else []
    return [node.path.parent.name, *(marker.args[0] for marker in reversed(list(node.iter_markers("needs")))), *gpu]
