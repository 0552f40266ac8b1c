"""What `report.json` holds. docs/interface.md describes the format."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tqconf.spec.catalog import faults, requirements

Outcome = Literal["passed", "failed", "error", "unsupported", "skipped"]
Verdict = Literal["pass", "fail", "incomplete"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "incomplete": 3}
BAD_USAGE = 2
Quantization = Literal["shown", "assumed", "not selected", "not shown"]
SAVED_TRAFFIC = "traffic"  # the folder of a report that has the shrunk failures, and the fact that names a case's file
SAVED_SUFFIX = ".traffic.json"
LAYERS = ("kernels", "engine", "e2e")
NOT_JUDGED = "not-judged"  # the symptom of an `error` whose case ran, but could not decide
NOT_APPLICABLE = "not-applicable"  # and of an `unsupported` whose subject lacks what the case is about
DOES_NOT_START = "does-not-start"  # the symptom of a deployment that the build refuses, or that does not fit its GPU


REFUSES_FLAGS = "the build refuses the flags"  # the name of a fact. No other case can then be set up.


class FitFact:
    """The names of the facts about a deployment's fit. Each is a whole number."""

    CONTEXT = "context"
    TOKENS = "tokens in the cache"
    TOKEN_BYTES = "bytes for a token"
    LONGEST_CONTEXT = "longest safe context"
    MOST_REQUESTS = "lower the requests to"  # 0 if the longest context needs no such change
    MEMORY_PERCENT = "lower the memory's percentage to"  # likewise


def is_under(case: str, paths: list[str]) -> bool:
    """Tell whether a case lies under one of these folders, files or cases. No paths stand for all of the suite's."""
    return any(re.match(rf"{re.escape(path)}(/|::|\[|$)", case) for path in paths or ["suites"])


def layer_of(case: str) -> str:
    """Return the second part of a case's path, as in `suites/kernels/`. A saved failure of traffic may lie anywhere."""
    path = case.partition("::")[0]
    return "e2e" if path.endswith(SAVED_SUFFIX) else path.partition("/")[2].partition("/")[0]


@dataclass
class Result:
    id: str
    requirement: str | None
    outcome: Outcome
    fault: str | None = None
    symptom: str | None = None
    message: str = ""
    measured: float | None = None
    limit: float | None = None
    facts: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    speeds: dict[str, float] = field(default_factory=dict)  # higher is better
    series: dict[str, list[float]] = field(default_factory=dict)  # tokens/s in each run
    variant: str | None = None  # the deployment or the server that it ran with; None for a case of the whole build
    signature: str = ""  # what tells a failure from others with its symptom; see signatures.py

    @property
    def function(self) -> str:
        """The case's id without its parameters."""
        return self.id.partition("[")[0]

    @property
    def is_served(self) -> bool:
        """Whether the case is of the end-to-end layer."""
        return layer_of(self.id) == "e2e"

    @property
    def has_trusted_speed(self) -> bool:
        """Whether the case measured a speed on right output, even if there was nothing to judge that speed by."""
        return bool(self.speeds) and (self.outcome == "passed" or self.symptom == NOT_JUDGED)

    @property
    def cause(self) -> str:
        """The name of a failure's known fault, or else its requirement and symptom."""
        return self.fault or f"{self.requirement} {self.symptom}"


def shows_quantization(results: Iterable[Result]) -> bool:
    """Tell whether a served case has seen that the cache is quantized, for which its kernels have to run."""
    showing = [id for id, requirement in requirements().items() if requirement.shows_quantization]
    return any(result.requirement in showing and result.outcome == "passed" for result in results)


@dataclass
class Scope:
    target: str | None  # such as "sm120"; None if the run stopped before it had one
    emulated: bool
    selection: str
    seed: int
    rerun_options: list[str]  # what `tqconf run` needs to run a case of this report in the same way
    deselected: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # case id: why this subject and device cannot run it
    paths: list[str] = field(default_factory=list)  # the files and cases that were named, if any
    not_selected: list[str] = field(default_factory=list)  # case ids, the slow ones included
    recipe: str | None = None
    ruled_out: list[str] = field(default_factory=list)  # conditions of faults that the recipe does not meet
    untested: list[str] = field(default_factory=list)  # parts of the recipe that its canary run dropped
    presets_left_out: dict[str, dict[str, str]] = field(default_factory=dict)  # requirement: preset: why no case ran
    narrowed_by: list[str] = field(default_factory=list)  # options such as --lf, which drop cases without naming them
    made_for: dict[str, str] = field(default_factory=dict)  # what a run has to share to use this one as its baseline
    quantization: Quantization | None = None  # of a served model's cache
    unmet_needs: dict[str, list[str]] = field(default_factory=dict)  # case id: the names of the needs that left it out
    also_excused: list[str] = field(default_factory=list)  # more such names, for when this report is a baseline
    own_folders: dict[str, str] = field(default_factory=dict)  # the path of each folder of the user's cases, by name

    @property
    def is_narrowed(self) -> bool:
        """Whether the arguments have left out some of the suite's cases."""
        return bool(self.deselected) or not is_under("suites", self.paths)

    def selects(self, case: str) -> bool:
        return is_under(case, self.paths) and case not in self.not_selected


@dataclass(frozen=True)
class OpenQuestion:
    """Something that bears on the verdict, and that was assumed, dropped or left unjudged. It rules out a pass."""

    found: str  # a sentence
    to_settle: str  # the command that would settle it, or else what to change
    about_the_subject: bool = False  # another build or model may have run, so a failure proves nothing either


@dataclass(frozen=True)
class Remedy:
    """A change of a deployment with which none of its cases fails."""

    change: str
    gives_up: str
    cases_passed: int
    still_open: list[str]  # what keeps the changed deployment from SAFE
    keeps: str = ""  # the features that a smaller change would give up


@dataclass
class CacheCost:
    """What one type of cache costs the real model, at decode steps. A figure that could not be taken is None."""

    kl: float | None = None
    same_top: float | None = None
    perplexity_loss: float | None = None
    shallow_speed: float | None = None  # tokens per second
    deep_speed: float | None = None
    is_unusable: bool = False  # it loses more quality than the limit allows, or its server failed
    remark: str = ""  # why, or why a figure is missing


@dataclass
class CacheRow:
    """What a deployment would get from one type of cache."""

    name: str
    flags: str
    starts: Literal["yes", "no", "unsure"]  # with the deployment's own context
    why: str = ""  # unless it starts
    token_bytes: int | None = None
    longest_context: int | None = None
    cost: CacheCost | None = None  # if the real model was served with it


@dataclass
class CacheComparison:
    rows: list[CacheRow]
    recommendation: str
    how_measured: str  # or why quality and speed were not


@dataclass
class CheckedDeployment:
    """What `tqconf check` tells of a deployment, beside the results of its cases."""

    file: str
    model: str  # its name, and where its shape is from
    notes: list[str] = field(default_factory=list)  # on how the file was read; they have no bearing on the verdict
    faults_not_reached: list[str] = field(default_factory=list)  # that the build has
    remedies: list[Remedy] | None = None  # the best first; None if none was looked for
    diff: str | None = None  # of the file, for the first remedy
    untried_changes: list[str] = field(default_factory=list)  # which were not needed, and may mend it too
    faults_once_it_fits: list[str] = field(default_factory=list)  # which a change for memory alone would reach
    comparison: CacheComparison | None = None  # with --compare


@dataclass(frozen=True)
class Change:
    id: str
    how: str


@dataclass(frozen=True)
class SpeedChange:
    id: str
    name: str
    old: float
    new: float


@dataclass
class Comparison:
    name: str  # of the baseline
    worse: list[Change] = field(default_factory=list)
    fixed: list[Change] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    speeds: list[SpeedChange] = field(default_factory=list)
    as_expected: int = 0
    not_selected: int = 0


@dataclass
class Report:
    subject: dict[str, str]
    scope: Scope
    environment: dict[str, str]
    results: list[Result] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # what went wrong outside any case
    baseline: Comparison | None = None
    open_questions: list[OpenQuestion] = field(default_factory=list)
    deployment: CheckedDeployment | None = None  # in a report of `tqconf check`

    def counts(self) -> Counter[Outcome]:
        return Counter(result.outcome for result in self.results)

    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def complete(self) -> bool:
        """Whether every selected case was judged, and something was served."""
        counts = self.counts()
        return not (self.problems or counts["error"] or counts["skipped"]) and counts["passed"] + counts["failed"] > 0

    @property
    def complete_but_for_speeds(self) -> bool:
        """Whether every case was judged, except for speeds that had nothing to be judged by."""
        open_cases = [result for result in self.results if result.outcome in ("error", "skipped")]
        return not (self.problems or self.open_questions) and all(result.has_trusted_speed for result in open_cases)

    @property
    def tested_another_subject(self) -> bool:
        return any(question.about_the_subject for question in self.open_questions)

    @property
    def verdict(self) -> Verdict:
        """The one rule, which the terminal, the exit code and every file of a report follow.

        A pass needs evidence for all that bears on it. A failure needs to be one of the subject that was asked about.
        """
        has_failed = self.baseline.worse if self.baseline else self.counts()["failed"]
        if has_failed and not self.tested_another_subject:
            return "fail"
        return "pass" if self.complete and not has_failed and not self.why_inconclusive() else "incomplete"

    def why_inconclusive(self) -> list[OpenQuestion]:
        """Return what keeps the run from a pass, beside its cases' own outcomes and its problems."""
        questions = list(self.open_questions)
        if self.counts()["failed"] and not self.counts()["passed"] and self.baseline and not self.baseline.worse:
            found = "No case passed. The baseline expects each failure, but nothing was shown to work."
            questions.append(OpenQuestion(found, "select more cases"))
        if self.scope.quantization == "not shown" and self.counts()["passed"]:
            found = "Nothing showed that the cache is quantized, and the other cases pass without that too."
            step = "give a canary or a control; or, for an engine that has no means to show it, --tq-assume-quantized"
            questions.append(OpenQuestion(found, step))
        if "failed plugins" in self.subject:
            found = "A plugin failed to load, so this is not the build that was meant to be tested."
            questions.append(OpenQuestion(found, f"mend or remove the plugin: {self.subject['failed plugins']}"))
        return questions

    def to_dict(self) -> dict[str, Any]:
        seen = [faults()[slug] for slug in sorted({result.fault for result in self.results if result.fault})]
        known = {f.slug: {"summary": f.summary, "link": f.link, "workaround": f.workaround} for f in seen}
        return {"verdict": self.verdict, **asdict(self), "faults": known}
