"""Plant one change at a time, run the suite, and print a table of what caught it.

Run it with a Python that has the vLLM release which the mutants were written for: `make mutants` does.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from typing import Any

from tools.mutant import Mutant, draw_mutants, load_mutants
from tools.planting import EditedBuild
from tqconf.spec.patches import StaleEdit

Results = dict[str, dict[str, Any]]  # by case id


@dataclass(frozen=True)
class Catch:
    as_expected: bool
    text: str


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
                where = f"{result['requirement']} `{case}`"
                return Catch(False, f"FALSE ALARM in {where}") if mutant.no_effect else Catch(True, where)
            if result["outcome"] == "error":
                return Catch(False, f"ERROR: {result['message']}")
    return Catch(True, f"no effect: {mutant.no_effect}") if mutant.no_effect else Catch(False, "SURVIVED")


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
    parser.add_argument("--mechanical", type=int, metavar="N", help="draw N mechanical mutants that change a result")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="pass over the first N of those")
    parser.add_argument("--seed", type=int, default=0, help="of the order in which they are drawn")
    options = parser.parse_args()
    if options.mechanical:
        counted = range(options.skip, options.skip + options.mechanical)
        candidates = draw_mutants(EditedBuild("vllm").package(), options.seed, counted)
    else:
        candidates = load_mutants()
    mutants = [
        mutant
        for mutant in candidates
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
