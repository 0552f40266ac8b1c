"""The changes that `mutate.py` plants: those written down in mutants/, and those drawn by a seed."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import yaml

from tools.mechanical import changes
from tools.planting import EditedBuild, edits_of
from tqconf.spec.patches import Edit

TOOLS = Path(__file__).parent


@dataclass(frozen=True)
class Mutant:
    name: str
    subject: str
    layer: str  # a marker expression
    edits: tuple[Edit, ...]
    suspect: str | None = None  # a `-k` expression for the cases to try first, which only saves time
    harmless: bool = False  # it must change no outcome
    no_effect: str = ""  # why a mechanical mutant changes no result
    arch: str = "sm120"
    gpu: bool = False  # only a GPU can show it
    patched: bool = False  # it is planted in vLLM with all patches, so that vLLM's own faults cannot hide it
    shows: str = ""  # when a user would meet it

    @property
    def unchanged(self) -> EditedBuild:
        return EditedBuild(self.subject, edits_of() if self.patched else ())

    @property
    def build(self) -> EditedBuild:
        return EditedBuild(self.subject, (*self.unchanged.edits, *self.edits))


def load_mutants() -> list[Mutant]:
    """Load each file's groups of `changes`. A change inherits its group's other fields, and may `also` edit more."""
    mutants = []
    for path in sorted((TOOLS / "mutants").glob("*.yaml")):
        for group in yaml.safe_load(path.read_text(encoding="utf-8")):
            for name, change in group.pop("changes").items():
                fields = group | change
                edit = Edit(fields.pop("file"), fields.pop("old"), fields.pop("new"), fields.pop("everywhere", False))
                others = [Edit(edit.file, **other) for other in fields.pop("also", [])]
                mutants.append(Mutant(f"{path.stem}/{name}", edits=(edit, *others), **fields))
    return mutants


def _mechanical_mutants(package: Path) -> Iterator[tuple[str, Mutant]]:
    """Yield every mechanical mutant of the files that mechanical.yaml names, each with its kind."""
    settings = yaml.safe_load((TOOLS / "mechanical.yaml").read_text(encoding="utf-8"))
    for short_name, file in settings["files"].items():
        source = (package / file["path"]).read_text(encoding="utf-8")
        seen: Counter[str] = Counter()
        for change in changes(source, settings["never"]):
            place = f"{short_name}:{change.node.lineno}-{change.kind}"
            seen[place] += 1
            name = f"{place}-{seen[place]}"
            mutant = Mutant(
                f"mechanical/{name}",
                subject="vllm",
                layer="(kernels or engine)",
                edits=(Edit(file["path"], source, change.applied_to(source)),),
                suspect=file["suspect"],
                no_effect=settings["change no result"].get(name, ""),
                arch="sm86" if name in settings["only on sm86"] else "sm120",
            )
            yield change.kind, mutant


def draw_mutants(package: Path, seed: int, counted: range) -> list[Mutant]:
    """Shuffle each kind of mechanical mutant, take them in turns, and return a stretch of that order.

    `counted` numbers only the mutants that change a result. The others between them come along.
    """
    by_kind = defaultdict(list)
    for kind, mutant in _mechanical_mutants(package):
        by_kind[kind].append(mutant)
    for kind, mutants in by_kind.items():
        random.Random(f"{seed} {kind}").shuffle(mutants)

    drawn = []
    number = 0
    for mutant in filter(None, chain.from_iterable(zip_longest(*(by_kind[kind] for kind in sorted(by_kind))))):
        if number in counted:
            drawn.append(mutant)
        if not mutant.no_effect:
            number += 1
    return drawn
