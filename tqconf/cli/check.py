"""`tqconf check FILE -- OPTIONS`: judge one deployment on the installed build, and find what makes it safe."""

import os
import re
import shutil
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from reference_kernels.formats import PRESETS
from tqconf.cli import check_screen
from tqconf.cli.doctor import check_hami
from tqconf.cli.judging import SERVED_CASES, VariantResults, run_with_progress
from tqconf.cli.remedies import ENGINE_CASES, KERNEL_CASES, find_remedies
from tqconf.core.errors import BadInput
from tqconf.report.files import remove_report, write_report
from tqconf.report.model import EXIT_CODES, Verdict
from tqconf.servers.checked import Checked
from tqconf.servers.engines.base import Recipe
from tqconf.servers.recipe_files import read_launch
from tqconf.servers.server_spec import GIVEN
from tqconf.spec.catalog import faults

SHOWS_QUANTIZATION = "suites/e2e/test_active.py::test_turboquant_is_active"
OF_THE_CONTROL = "suites/e2e/test_canary.py::test_control_copies"  # which says nothing about the deployment
_SLOW_TO_START = re.compile(r"test_planning|test_architecture")  # these files load the build a second time


def _own_options(options: Namespace) -> tuple[list[str], Path | None]:
    """Return the options of every run, and the folder for the verdict's report."""
    parser = ArgumentParser("tqconf check", add_help=False, allow_abbrev=False)
    parser.add_argument("--tq-report", type=Path)
    parser.add_argument("--tq-baseline")
    own, others = parser.parse_known_args(options.pytest)
    if own.tq_baseline:
        raise BadInput("a baseline cannot make a deployment safe: drop --tq-baseline")
    file = [f"--tq-deployment={options.file}", *([f"--tq-service={options.service}"] if options.service else [])]
    return [*file, *others], own.tq_report.expanduser().absolute() if own.tq_report else None


def _why_it_cannot_run(recipe: Recipe) -> str | None:
    cache, engine = recipe.settings.cache, recipe.engine
    if not engine.installed_launch:
        return f"{type(engine).__name__} cannot serve a canary: give it its real model, with tqconf run --tq-recipe"
    if recipe.launch and not shutil.which(recipe.launch[0]):
        return f"{recipe.launch[0]} is not installed here"
    if recipe.launch == engine.installed_launch and engine.package and not find_spec(engine.package):
        return f"this environment's Python has no {engine.package}: install the suite beside it"
    unknown = engine.unknown_flags(recipe)
    if cache is None and unknown:
        return f"its cache type is not known: no known flag sets one, but {', '.join(unknown)} might"
    if recipe.launch and unknown:
        return f"this build would not start: if the file is for another {recipe.launch[0]}, put that first on your PATH"
    if cache is None:
        return "it does not ask for a quantized cache"
    if not recipe.launch and cache not in PRESETS:
        return f"its cache type, {cache}, is none of TurboQuant's presets: {', '.join(PRESETS)}"
    return None


def _cases_of_known_faults() -> list[str]:
    """Return the cases that tell which other faults the build has. They do not bear on the verdict."""
    cases = [fault.case for fault in faults().values() if fault.seen_as and fault.case and not fault.target]
    return [
        f"suites/{case}" for case in cases if case.startswith(("kernels", "engine")) if not _SLOW_TO_START.search(case)
    ]


def main(options: Namespace) -> int:
    arguments, folder = _own_options(options)
    if folder:
        remove_report(folder)
    launch = read_launch(options.file, options.service)
    checked = Checked.of(launch)
    recipe = checked.recipe
    limits = [text for level, text in check_hami(launch.variables) if level == "problem"]
    mistakes = [*limits, *(text for level, text in recipe.engine.lint(recipe) if level == "problem")]
    if obstacle := _why_it_cannot_run(recipe):
        print(check_screen.not_run(launch, [obstacle, *mistakes], options))
        return EXIT_CODES["incomplete"]

    cases = [*SERVED_CASES, SHOWS_QUANTIZATION, f"--deselect={OF_THE_CONTROL}"]
    if not recipe.launch:
        cases += [*ENGINE_CASES, KERNEL_CASES, *_cases_of_known_faults()]
    processes = ["-n", "2"] if len(os.sched_getaffinity(0)) > 1 and not recipe.launch else []
    whole = run_with_progress("checking", [*processes, *arguments, *cases], folder)
    judgement = VariantResults.of(whole, GIVEN)
    if any(not case.startswith(OF_THE_CONTROL) for case in whole.scope.not_selected):
        judgement = replace(judgement, problems=[*judgement.problems, "the options leave out some of the cases"])
    report = replace(whole, results=judgement.results)
    if folder:
        write_report(report, folder)

    verdict: Verdict = "fail" if judgement.failures else "incomplete" if judgement.doubts or limits else "pass"
    others = list(dict.fromkeys(result.fault for result in whole.failures() if result.fault))
    answer = check_screen.Answer(verdict, report, judgement, others, mistakes)
    print(check_screen.verdict(launch, checked, answer, options), flush=True)
    if judgement.failures:
        print(check_screen.remedies(launch, find_remedies(recipe, judgement, arguments)))
    return EXIT_CODES[verdict]
