"""What a run tests, and where. It is settled once from the options, before torch is imported."""

import re
from dataclasses import dataclass, field

from tqconf.machine.gpus import GIB, Gpu
from tqconf.spec.catalog import ANY_ENGINE
from tqconf.spec.needs import MinContext, Need
from tqconf.text.bad_input import BadInput


@dataclass(frozen=True)
class SubjectKind:
    """All that differs between kinds of subject."""

    pattern: str  # of the subject's name
    adapter: str | None  # "module:Class" under tqconf.subjects; None if only requests reach the build
    meets: set[Need]
    meets_with_gpu: set[Need] = field(default_factory=lambda: {Need.GPU})
    reasons: dict[Need | MinContext, str] = field(default_factory=dict)  # in place of a need's own
    uses_torch: bool = True  # for its own work, which can then be emulated
    package: str | None = None  # that has to be installed
    engine: str = ANY_ENGINE  # whose known faults it can have; a user's kernels may be a copy of any engine's


_PAGED_KERNELS = {Need.KERNELS, Need.BLOCKS, Need.TRITON}
_KINDS = [
    SubjectKind("reference", "reference:ReferenceSubject", _PAGED_KERNELS | {Need.ENGINE, Need.E2E}),
    SubjectKind(
        "vllm",
        "vllm:VllmSubject",
        _PAGED_KERNELS | {Need.ENGINE, Need.PLANNER, Need.HTTP_SERVER},
        meets_with_gpu={Need.GPU, Need.E2E},
        reasons={Need.E2E: "serving with vLLM's kernels needs a GPU"},
        package="vllm",
        engine="vllm",
    ),
    SubjectKind(
        "server", None, {Need.E2E, Need.HTTP_SERVER}, reasons={Need.ENGINE: Need.KERNELS.reason}, uses_torch=False
    ),
    SubjectKind("ggml:.+", "ggml.kernels:GgmlSubject", {Need.KERNELS}, uses_torch=False, engine="llamacpp"),
    SubjectKind(r"[\w.]+:[A-Za-z_]\w*", "external:ExternalSubject", _PAGED_KERNELS),
]


def kind_of(subject: str) -> SubjectKind:
    for kind in _KINDS:
        if re.fullmatch(kind.pattern, subject):
            return kind
    raise BadInput(f"--tq-subject={subject}: choose auto, reference, vllm, ggml:DIR or module:Class")


@dataclass(frozen=True)
class Target:
    subject: str  # "reference", "vllm", "server", "ggml:DIR" or "module:Class"
    arch: int
    gpu: Gpu | None  # None: run on the CPU, and emulate `arch` if the subject allows it
    server_arguments: tuple[str, ...] = ()  # a recipe's model and then its flags; empty without a recipe
    memory_bytes: int = 24 * GIB  # of the GPU that the verdict is for

    @property
    def kind(self) -> SubjectKind:
        return kind_of(self.subject)

    @property
    def emulated(self) -> bool:
        return self.gpu is None and self.kind.uses_torch

    @property
    def device(self) -> str:
        """The device of the suite's own tensors. ggml copies them to its own."""
        return "cuda:0" if self.gpu and self.kind.uses_torch else "cpu"
