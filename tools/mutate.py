"""Plant one change at a time, run the suite, and print a table of what caught it. docs/mutants.md has the last one.

Run it with a Python that has the vLLM release which the mutants were written for: `make mutants` does.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from tools.cures import CURES
from tools.planting import Edit, EditedBuild, StaleEdit

Results = dict[str, dict[str, Any]]  # by case id


@dataclass(frozen=True)
class Mutant:
    name: str
    subject: str
    layer: str  # a marker expression
    edits: tuple[Edit, ...]
    suspect: str | None = None  # a `-k` expression for the cases to try first, which only saves time
    harmless: bool = False
    arch: str = "sm120"
    gpu: bool = False  # only a GPU can show it
    cured: bool = False  # it is planted in vLLM with the edits of cures.py
    shows: str = ""  # when a user would meet it

    @property
    def unchanged(self) -> EditedBuild:
        return EditedBuild(self.subject, CURES if self.cured else ())

    @property
    def build(self) -> EditedBuild:
        return EditedBuild(self.subject, (*self.unchanged.edits, *self.edits))


@dataclass(frozen=True)
class Catch:
    as_expected: bool
    text: str


def load_mutants() -> list[Mutant]:
    """Load each file's groups of `changes`. A change inherits its group's other fields, and may `also` edit more."""
    mutants = []
    for path in sorted(Path(__file__).with_name("mutants").glob("*.yaml")):
        for group in yaml.safe_load(path.read_text(encoding="utf-8")):
            for name, change in group.pop("changes").items():
                fields = group | change
                edit = Edit(fields.pop("file"), fields.pop("old"), fields.pop("new"), fields.pop("everywhere", False))
                others = [Edit(edit.file, **other) for other in fields.pop("also", [])]
                mutants.append(Mutant(f"{path.stem}/{name}", edits=(edit, *others), **fields))
    return mutants


def _results(build: EditedBuild, *arguments: str) -> Results:
    return {result["id"]: result for result in build.run(*arguments)["results"]}


@cache
def _unchanged_results(build: EditedBuild, selection: tuple[str, ...]) -> Results:
    return _results(build, *selection)


def _selection(mutant: Mutant, device: str) -> tuple[str, ...]:
    return "-m", f"{mutant.arch} and {mutant.layer}" if device == "cpu" else mutant.layer, f"--tq-device={device}"


def _compare(before: Results, after: Results) -> Catch:
    if not before or any(result["outcome"] in ("error", "skipped") for result in (*before.values(), *after.values())):
        return Catch(False, "ERROR: not every case was judged")
    changed = [
        case
        for case in before | after
        if any(before.get(case, {}).get(key) != after.get(case, {}).get(key) for key in ("outcome", "fault"))
    ]
    return Catch(False, f"FALSE ALARM in `{changed[0]}`") if changed else Catch(True, "no outcome changed")


def hunt(mutant: Mutant, device: str = "cpu", excused: tuple[str, ...] = ()) -> Catch:
    """Only a failure counts, and not one of the `excused` cases, which fail without the change."""
    arguments = [*_selection(mutant, device), "-x", *(f"--deselect={case}" for case in excused)]
    for narrowed in ([["-k", mutant.suspect]] if mutant.suspect else []) + [[]]:
        for result in _results(mutant.build, *arguments, *narrowed).values():
            if result["outcome"] == "failed":
                case = result["id"].partition("::")[2].partition("[")[0]
                return Catch(True, f"{result['requirement']} `{case}`")
            if result["outcome"] == "error":
                return Catch(False, f"ERROR: {result['message']}")
    return Catch(False, "SURVIVED")


def judge(mutant: Mutant, device: str) -> Catch:
    selection = _selection(mutant, device)
    before = _unchanged_results(mutant.unchanged, selection)
    try:
        if mutant.harmless:
            return _compare(before, _results(mutant.build, *selection))
        return hunt(mutant, device, tuple(case for case, result in before.items() if result["outcome"] == "failed"))
    except StaleEdit as error:
        return Catch(False, f"STALE: {error}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.mutate", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="NAME", help="such as 'reference/*'")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    mutants = [
        mutant
        for mutant in load_mutants()
        if any(fnmatch(mutant.name, pattern) for pattern in options.patterns)
        and (options.device != "cpu" or not mutant.gpu)
    ]
    if not mutants:
        parser.error(f"no mutant that runs on {options.device} is named {' or '.join(options.patterns)}")

    print("| Change | Result |\n| --- | --- |")
    wrong = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        unchanged = {(mutant.unchanged, _selection(mutant, options.device)) for mutant in mutants}
        list(pool.map(lambda build: _unchanged_results(*build), unchanged))
        for mutant, finding in zip(mutants, pool.map(lambda m: judge(m, options.device), mutants), strict=True):
            print(f"| {mutant.name} | {finding.text} |", flush=True)
            wrong += not finding.as_expected
    print(f"\n{len(mutants) - wrong} of {len(mutants)} as expected")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
