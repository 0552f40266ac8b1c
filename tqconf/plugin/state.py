"""What the parts of the plugin share within one process."""

from dataclasses import dataclass, field

import pytest

from tqconf.machine.gpus import Gpu
from tqconf.plugin.settling import Settled
from tqconf.report.baseline import Baseline
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.deployment import Deployment
from tqconf.spec.floors import UNKNOWN_GPU, Floors
from tqconf.spec.target import Target


@dataclass
class Collected:
    """What only a process that collects the cases learns. A worker hands it to the controller."""

    cases: dict[str, str] = field(default_factory=dict)  # id: requirement
    groups: dict[str, str] = field(default_factory=dict)  # id: the name of the cases that one process has to run
    left_out: dict[str, str] = field(default_factory=dict)  # id: reason
    unmet_needs: dict[str, list[str]] = field(default_factory=dict)  # id: their names; the reason is the first one's
    presets_left_out: dict[str, dict[str, str]] = field(default_factory=dict)
    deselected: int = 0
    not_selected: list[str] = field(default_factory=list)
    selected_requirements: list[str] = field(default_factory=list)  # of the cases that run or are left out


@dataclass
class Run:
    target: Target
    slow: bool  # whether `-m` asks for the slow cases
    gpus: list[Gpu]  # the target's and those of the same model, for `-n` to spread over
    servers: list[ServerSpec]
    floors: Floors
    baseline: Baseline | None
    assume_quantized: bool
    text: str = ""  # on which a real model's quality is measured
    servers_that_run_alone: set[ServerSpec] = field(default_factory=set)  # they need the other processes' memory
    deployments: list[Deployment] = field(default_factory=list)
    has_deployment: bool = False  # also true for an engine that only requests reach, which has no `deployments`
    only_marked: tuple[str, ...] = ()  # a command's run has only the cases with one of these markers
    failed_last: set[str] = field(default_factory=set)  # the ids that pytest has kept of earlier runs
    settled: Settled | None = None  # for a deployment, and for the variants of a search
    collected: Collected = field(default_factory=Collected)
    subject: dict[str, str] = field(default_factory=dict)  # what the subject says of itself, once it is loaded
    problems: list[str] = field(default_factory=list)  # what went wrong outside any case
    context_lost: bool = False  # a kernel's error leaves the CUDA context unusable for good

    @property
    def card(self) -> str:
        """The GPU's name, as floors and baselines have it."""
        return self.target.gpu.name if self.target.gpu else UNKNOWN_GPU

    def baseline_speeds(self, case: str) -> dict[str, float]:
        """Return the baseline's speeds for a case, if they were taken on the same kind of GPU."""
        if not self.baseline or (self.baseline.gpu or UNKNOWN_GPU).lower() != self.card.lower():
            return {}
        return self.baseline.speeds.get(case, {})


RUN = pytest.StashKey[Run]()
