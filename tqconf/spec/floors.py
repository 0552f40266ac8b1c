"""Load and record the speeds and the quality that a build has to reach: a runner's own floors, or else the suite's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pydantic
import tomlkit

from reference_kernels.formats import PRESETS
from tqconf.outcomes.errors import HarnessError
from tqconf.paths import FIXTURES
from tqconf.spec.architectures import TARGETS, architecture
from tqconf.text.user_files import SCHEMA, Section, parse_toml, read_text, replace_file, spelled, validate

# Below this share of an earlier speed, a server counts as slower. A GPU that warms up loses about 4%, and a loss of
# a fifth has to be seen through noise.
SLOWER = 0.85
SLOWER_WITH_BALLAST = 0.95  # the GPU sets that speed, and it varies little enough to see a loss of a tenth
TOKENS_PER_SECOND = "tokens/s"  # how the name of each speed ends that can have a floor
UNKNOWN_GPU = "unknown"  # what floors are kept under where nothing tells the GPU, as for a running server
WORKLOADS = (
    *("shallow x1", "deep x1", "shallow x2", "shallow x4"),
    *("32K x1", "32K x4", "100K x1", "100K x4", "prompt of 32K", "continuation at 100K"),
    *("store", "decode", "verify", "prefill"),
)
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class _PathRatios(Section):
    store_over_copy: Positive | None = None
    decode_over_copy: Positive | None = None
    verify_over_copy: Positive | None = None
    prefill_over_matmul: Positive | None = None


class _Ratios(_PathRatios):
    over_control: Positive | None = None
    presets: dict[str, _PathRatios] = {}  # noqa: RUF012

    @pydantic.field_validator("presets")
    @classmethod
    def _known_presets(cls, presets: dict[str, _PathRatios]) -> dict[str, _PathRatios]:
        if unknown := [name for name in presets if name.lower() not in PRESETS]:
            raise ValueError(f"unknown preset {unknown[0]!r}; choose {', '.join(PRESETS)}")
        return {name.lower(): value for name, value in presets.items()}


def kernels_name(preset: str) -> str:
    """Return what stands for a recipe in the floors of a preset's kernels."""
    return f"kernels+{preset}"


class SpeedFloor(Section):
    card: str
    recipe: str
    workload: str
    tokens_per_second: Positive
    source: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return _key(self.card, self.recipe, self.workload)


class _QualityLimit(Section):
    perplexity_loss: Positive

    @pydantic.field_validator("perplexity_loss")
    @classmethod
    def _is_a_share(cls, loss: float) -> float:
        if loss > 1:
            raise ValueError("this is a share, and at most 1: write 0.15 for 15%")
        return loss


class FloorsFile(Section):
    quality: _QualityLimit | None = None
    ratios: dict[str, _Ratios] = {}  # noqa: RUF012
    speeds: list[SpeedFloor] = []  # noqa: RUF012

    @pydantic.field_validator("ratios")
    @classmethod
    def _known_architectures(cls, ratios: dict[str, _Ratios]) -> dict[str, _Ratios]:
        if unknown := [name for name in ratios if name.lower() not in ("default", *TARGETS)]:
            raise ValueError(f"unknown key {unknown[0]!r}; choose default or {', '.join(TARGETS)}")
        return {name.lower(): value for name, value in ratios.items()}

    def check_applies(self, arch: int, gpu: str, recipes: list[str]) -> None:
        """Raise a HarnessError if no entry is for this run, since its speed would then be held to nothing."""
        ratios = [self.ratios.get(name, _Ratios()) for name in (f"sm{arch}", "default")]
        names = [*recipes, *map(kernels_name, PRESETS)]
        keys = {_key(gpu, name, workload) for name in names for workload in WORKLOADS}
        is_only_for_quality = self.quality and not (self.ratios or self.speeds)
        has_ratios = any(ratio != _Ratios() for ratio in ratios)
        if not (is_only_for_quality or has_ratios or any(floor.key in keys for floor in self.speeds)):
            has = [*self.ratios, *(f"{floor.recipe} on {floor.card}, {floor.workload}" for floor in self.speeds)]
            raise HarnessError(
                f"No entry of --tq-floors is for this run. The run is for sm{arch}, and serves "
                f"{', '.join(recipes[:4])} on the GPU {gpu!r}. The file has {'; '.join(has[:4]) or 'nothing'}. "
                "Record floors for this run with `tqconf calibrate`, or drop --tq-floors."
            )


def _key(gpu: str, recipe: str, workload: str) -> tuple[str, ...]:
    """Return what a floor is found by. A GPU's name counts without its maker's, in any letter case or spacing."""
    gpu = re.sub(r"\b(nvidia|geforce|gpu)\b", "", gpu.lower())
    return tuple(" ".join(part.lower().split()) for part in (gpu, recipe, workload))


def read_floors(path: Path) -> FloorsFile:
    return validate(FloorsFile, parse_toml(read_text(path), path).unwrap(), path)


@dataclass(frozen=True)
class Floors:
    files: tuple[FloorsFile, ...]  # the first that has an entry counts
    arch: int

    @classmethod
    def of(cls, own: FloorsFile | None, arch: int) -> "Floors":
        shipped = read_floors(FIXTURES / "floors.toml")
        shipped.ratios[f"sm{arch}"] = _Ratios(over_control=architecture(arch).over_control)
        return cls((own, shipped) if own else (shipped,), arch)

    def ratio(self, name: str, preset: str = "") -> float:
        """Return a floor that needs no calibration. Within a table, an entry for the preset comes first."""
        tables = [file.ratios.get(key, _Ratios()) for file in self.files for key in (f"sm{self.arch}", "default")]
        entries = [entry for table in tables for entry in (table.presets.get(preset), table)]
        return float(next(ratio for entry in entries if (ratio := getattr(entry, name, None))))

    @property
    def perplexity_loss(self) -> float:
        """The most that a cache type may add to a real model's perplexity, as a share."""
        return next(file.quality.perplexity_loss for file in self.files if file.quality)

    @property
    def origin(self) -> str:
        """Where the suite's own ratios for this architecture come from."""
        return "measured" if architecture(self.arch).measured else "derived from measurements on sm90"

    def speed(self, gpu: str, recipe: str, workload: str) -> SpeedFloor | None:
        key = _key(gpu, recipe, workload)
        return next((floor for file in self.files for floor in file.speeds if floor.key == key), None)


def record_floors(path: Path, floors: Iterable[SpeedFloor]) -> None:
    """Add these floors to a file, or update them there. Its other entries and its comments stay as they are."""
    document = parse_toml(read_text(path) if path.exists() else f"schema = {SCHEMA}\n", path)
    keys = [floor.key for floor in validate(FloorsFile, document.unwrap(), path).speeds]
    tables = document.setdefault(spelled(document, "speeds"), tomlkit.aot())
    for floor in floors:
        if floor.key in keys:
            table = tables[keys.index(floor.key)]
            table.update({spelled(table, name): getattr(floor, name) for name in ("tokens_per_second", "source")})
        else:
            tables.append(floor.model_dump())
    replace_file(path, tomlkit.dumps(document))
