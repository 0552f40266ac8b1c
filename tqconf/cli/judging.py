"""Judge variants of a recipe by running the cases on them. `check` and `isolate` share this one idea of right."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqconf.cli.progress import VERBOSE, progress
from tqconf.cli.run import run_cases
from tqconf.report.model import Report, Result
from tqconf.servers.variants import Variant, name_of

SERVED_CASES = [
    "suites/e2e/test_canary.py",
    "suites/e2e/test_deployment.py",
    "suites/e2e/test_state.py",
    "suites/e2e/test_sampling.py::test_sampled_answer_is_right",
]


@dataclass(frozen=True)
class VariantResults:
    results: list[Result]
    problems: list[str]

    @classmethod
    def of(cls, report: Report, name: str) -> "VariantResults":
        """Pick one variant's results from a report."""
        parameters = [f"[{kind}={name}{end}" for kind in ("deployment", "server") for end in "-]"]
        own = [result for result in report.results if any(parameter in result.id for parameter in parameters)]
        return cls(own, report.problems + report.doubts())

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def passed(self) -> int:
        return sum(result.outcome == "passed" for result in self.results)

    @property
    def doubts(self) -> list[str]:
        """Why the cases that did not fail fall short of showing the variant to be right."""
        unjudged = [
            result.message
            for result in self.results
            if result.outcome in ("error", "skipped") and not result.has_trusted_speed
        ]
        return list(dict.fromkeys([*self.problems, *unjudged])) or ([] if self.passed else ["no case passed"])

    @property
    def is_right(self) -> bool:
        return not self.failures and not self.doubts


def run_with_progress(title: str, arguments: Sequence[str], folder: Path | None = None) -> Report:
    with progress(title) as output:
        return run_cases([*arguments, *VERBOSE], folder, output=output)


def judge(
    title: str, arguments: Sequence[str], variants: Sequence[Variant], folder: Path | None = None
) -> dict[Variant, VariantResults]:
    """Run the cases that the arguments name on each variant, all in one run."""
    changes = [f"--tq-change={name_of(variant)}" for variant in variants]
    report = run_with_progress(title, [*arguments, *changes], folder)
    return {variant: VariantResults.of(report, name_of(variant)) for variant in variants}
