"""`tqconf bisect SLUG_OR_CASE BUILD...`, and `tqconf bisect SLUG_OR_CASE --git CHECKOUT GOOD BAD`"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from tqconf.builds.candidates import Candidate, Judgement, judgement_of, with_libraries
from tqconf.builds.commits import Checkout
from tqconf.builds.installing import digest, parse_builds
from tqconf.builds.reports import report_on
from tqconf.builds.search import Outcomes, changes, search
from tqconf.outcomes.errors import HarnessError
from tqconf.paths import CACHE
from tqconf.report import summary
from tqconf.report.files import remove_report
from tqconf.report.model import EXIT_CODES
from tqconf.runner.case_arguments import case_arguments
from tqconf.text.bad_input import BadInput

FOUND, NO_CHANGE = 0, 1
MOST_LISTED = 20


def _candidates(options: Namespace) -> list[Candidate]:
    if options.git:
        if options.builds:
            raise BadInput("give builds or --git, not both; --libraries names the build that commits run on")
        path, good, bad = options.git
        checkout = Checkout.open(path)
        commits = checkout.between(good, bad)
        for end in (good, bad):
            if checkout.resolve(end) not in (commits[0].hash, commits[-1].hash):
                print(f"{end} is on another branch, so the search starts where the two part, at {commits[0].name}.\n")
        return with_libraries(commits, options.libraries)
    if options.libraries:
        raise BadInput("--libraries goes with --git")
    builds = parse_builds(options.builds)
    if len(builds) < 2:
        raise BadInput("name two or more builds, oldest first, or give --git CHECKOUT GOOD BAD")
    return list(map(Candidate, builds))


def _change(what: str, span: list[Candidate], *, now_fails: bool) -> str:
    """Tell of a change between the first and the last of these. Those in between were not judged."""
    before, *suspects = span
    last = suspects[-1]
    happened = "came in" if now_fails else "was fixed"
    if len(suspects) == 1:
        lines = [f"{what} {happened} with {last.title}"]
    else:
        lines = [
            f"{what} {happened} with one of these {len(suspects)} {'commits' if last.commit else 'builds'} after "
            f"{before.name}. Only the last could be judged."
        ]
        lines += [f"  {suspect.title}" for suspect in suspects]
        if len(suspects) > MOST_LISTED:
            lines[MOST_LISTED - 1 : -1] = ["  ..."]
    if last.commit and len(last.commit.parents) > 1:
        lines.append(f"{last.name} is a merge. To search its branch, give {last.name}^1 and {last.name}^2 to --git.")
    return "\n".join(lines)


def _no_change(what: str, outcomes: Outcomes, count: int) -> str:
    judged = [fails for fails in outcomes.values() if fails is not None]
    if not judged:
        return f"No answer: none of the {len(outcomes)} that were tried could be judged."
    where = "each" if judged[0] else "none"
    return f"No change found. {what} is in {where} of those that were judged, which are {len(judged)} of {count}."


def _answer(what: str, candidates: list[Candidate], outcomes: Outcomes) -> Iterator[str]:
    for before, after in changes(outcomes):
        yield _change(what, candidates[before : after + 1], now_fails=bool(outcomes[after]))
    if not changes(outcomes):
        yield _no_change(what, outcomes, len(candidates))
    compiled = [each.commit for each in candidates[1:] if each.commit and each.commit.changes_compiled_code]
    if compiled and len({each.build for each in candidates}) == 1:
        yield (
            f"Compiled code changes in {len(compiled)} of these commits, and all ran on the same libraries. "
            "To test that too, give --libraries=nightly or --libraries=compile."
        )


def main(options: Namespace) -> int:
    arguments = case_arguments(options.what, options.pytest)
    slug = None if "::" in options.what else options.what.lower()
    candidates = _candidates(options)
    output: Path = options.output or CACHE / "bisect" / digest(arguments)  # the current folder may be the checkout
    judgements: dict[int, Judgement] = {}

    def judge(place: int) -> bool | None:
        candidate = candidates[place]
        folder = output / candidate.name
        try:
            judgements[place] = judgement_of(
                report_on(candidate.build, arguments, folder, commit=candidate.commit), slug
            )
        except HarnessError as error:
            remove_report(folder)
            judgements[place] = Judgement(None, str(error))
        print(f"tqconf: {candidate.name}, {place + 1} of {len(candidates)}: {judgements[place]}", file=sys.stderr)
        return judgements[place].fails

    outcomes = search(len(candidates), judge)
    width = max(len(candidates[place].name) for place in judgements)
    tried = [f"{candidates[place].name:{width}}  {judgements[place]}" for place in sorted(judgements)]
    what = slug or f"The failure of {summary.short(options.what)}"
    print(*_answer(what, candidates, outcomes), "\n".join(tried), f"The reports are in {output}", sep="\n\n")
    if changes(outcomes):
        return FOUND
    return EXIT_CODES["incomplete"] if None in outcomes.values() else NO_CHANGE
