"""Judge variants of a recipe by running the cases on them. `check` and `isolate` share this one idea of right."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqconf.recipes.variants import Variant, name_of
from tqconf.report.model import NOT_JUDGED, Report, Result, shows_quantization
from tqconf.runner.progress import progress
from tqconf.runner.runs import run_cases
from tqconf.servers.engines.base import Recipe

JUDGING_CASES = ["--tq-marked=judges_deployments", "--tq-marked=for_deployments"]
FITTING_CASES = ["--tq-marked=fits_a_deployment"]


@dataclass(frozen=True)
class VariantResults:
    results: list[Result]
    problems: list[str]

    @classmethod
    def of(cls, report: Report, name: str) -> "VariantResults":
        """Pick one variant's results from a report."""
        own = [result for result in report.results if result.variant == name]
        questions = [f"{question.found} To settle it: {question.to_settle}" for question in report.why_inconclusive()]
        return cls([] if report.tested_another_subject else own, report.problems + questions)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def passed(self) -> int:
        return sum(result.outcome == "passed" for result in self.results)

    @property
    def all_passed(self) -> bool:
        return not (self.failures or self.why_inconclusive)

    @property
    def shows_quantization(self) -> bool:
        return shows_quantization(self.results)

    @property
    def unjudged(self) -> list[Result]:
        return [one for one in self.results if one.outcome in ("error", "skipped") and not one.has_trusted_speed]

    @property
    def why_inconclusive(self) -> list[str]:
        """Why the cases that did not fail fall short of showing the variant to be right."""
        reasons = [*(result.message for result in self.unjudged), *self.problems]
        return list(dict.fromkeys(reasons)) or ([] if self.passed else ["no case passed"])

    def mends(self, failing: set[str]) -> bool:
        """Tell whether every case ran, none failed, and those that failed before were judged. Others may stay open."""
        stays_open = [one for one in self.unjudged if one.symptom == NOT_JUDGED and one.function not in failing]
        return bool(self.passed) and not (self.failures or self.problems) and stays_open == self.unjudged


def processes_for(recipe: Recipe) -> list[str]:
    """Return the option for a second process. A program that is only served would leave that idle."""
    return ["-n", "2"] if len(os.sched_getaffinity(0)) > 1 and not recipe.launch else []


def run_with_progress(title: str, arguments: Sequence[str], folder: Path | None = None) -> Report:
    with progress(title) as output:
        return run_cases(arguments, folder, output=output)


def judge(
    title: str,
    arguments: Sequence[str],
    variants: Sequence[Variant],
    folder: Path | None = None,
    marked: Sequence[str] = JUDGING_CASES,
) -> dict[Variant, VariantResults]:
    """Run the judging cases, or those of them that the arguments name, on each variant, all in one run."""
    changes = [f"--tq-change={name_of(variant)}" for variant in variants]
    report = run_with_progress(title, [*arguments, *marked, *changes], folder)
    return {variant: VariantResults.of(report, name_of(variant)) for variant in variants}
