"""The builds or commits that `bisect` chooses among, and whether the report of one shows a fault."""

import re
import sys
from dataclasses import dataclass

from tqconf.builds.commits import Commit
from tqconf.builds.installing import Build, locate
from tqconf.outcomes.errors import HarnessError
from tqconf.report.model import Report
from tqconf.text.bad_input import BadInput
from tqconf.text.output import redacted

# vLLM takes a backend that does not import for one that refuses the configuration, so a case can fail of that.
_DOES_NOT_IMPORT = re.compile(r"(^|TURBOQUANT: \[)(Import|ModuleNotFound|Syntax)Error| in <module>\)$")


@dataclass(frozen=True)
class Candidate:
    build: Build
    commit: Commit | None = None  # whose Python code replaces the build's

    @property
    def name(self) -> str:
        return self.commit.name if self.commit else self.build.name

    @property
    def title(self) -> str:
        return f"{self.name} {_one_line(self.commit.subject)}" if self.commit else self.name


@dataclass(frozen=True)
class Judgement:
    fails: bool | None  # None if the build cannot be judged
    reason: str

    def __str__(self) -> str:
        return {True: "fails: ", False: "", None: "skipped: "}[self.fails] + _one_line(self.reason)


def _one_line(text: str) -> str:
    line = " ".join("".join(each if each.isprintable() else " " for each in redacted(text)).split())
    return line if len(line) <= 240 else f"{line[:80]} ... {line[-155:]}"


def judgement_of(report: Report, slug: str | None) -> Judgement:
    """Tell whether a report shows this fault, or any failure if none is named. Another failure may hide a fault."""
    failures = report.failures()
    if "failed plugins" in report.subject:
        return Judgement(None, f"a plugin did not load: {report.subject['failed plugins']}")
    if slug and any(failure.fault == slug for failure in failures):
        return Judgement(True, slug)
    if broken := [failure for failure in failures if _DOES_NOT_IMPORT.search(failure.message)]:
        return Judgement(None, f"it does not import: {broken[0].message}")
    if failures:
        how = failures[0].fault or f"{failures[0].cause}: {failures[0].message}"
        return Judgement(None, f"the case fails in another way: {how}") if slug else Judgement(True, how)
    not_judged = [result.message for result in report.results if result.outcome in ("error", "skipped")]
    if not_judged or report.problems or not report.results:
        reasons = [*not_judged, *report.problems, *report.scope.left_out.values(), "no case ran"]
        return Judgement(None, reasons[0])
    return Judgement(False, "passes" if report.counts()["passed"] else f"unsupported: {report.results[0].message}")


def with_libraries(commits: list[Commit], libraries: str | None) -> list[Candidate]:
    """Give each commit the build whose compiled libraries it runs on. Commits that change only Python share one."""
    if libraries is None:
        try:
            locate(sys.executable, "vllm")
        except HarnessError:
            raise BadInput("--git needs vLLM's compiled libraries: install vLLM, or give --libraries") from None
        return [Candidate(Build("installed"), commit) for commit in commits]
    if libraries not in ("nightly", "compile"):
        build = Build.parse(libraries)
        return [Candidate(build, commit) for commit in commits]
    candidates: list[Candidate] = []
    for commit in commits:
        if candidates and not commit.changes_compiled_code:
            build = candidates[-1].build
        elif libraries == "nightly":
            build = Build(commit.name, nightly=commit.hash)
        else:
            build = Build(commit.name, f"vllm @ git+{commit.repository.as_uri()}@{commit.hash}")
        candidates.append(Candidate(build, commit))
    return candidates
