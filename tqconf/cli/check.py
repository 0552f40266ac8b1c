"""`tqconf check FILE -- OPTIONS`: judge one deployment on the installed build, and find what makes it safe."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from tqconf.cli import check_screen
from tqconf.deploy.judging import VariantResults, run_with_progress
from tqconf.deploy.remedies import find_remedies
from tqconf.text.bad_input import BadInput
from tqconf.report.files import remove_report, write_report
from tqconf.report.model import EXIT_CODES, CheckedDeployment, Remedy, Report
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.launch_files.changes import describe_change
from tqconf.recipes.open_questions import Commands, faults_not_looked_for
from tqconf.recipes.recipe_files import read_launch
from tqconf.servers.server_spec import GIVEN
from tqconf.recipes.variants import Variant, applied

_NOT_FOR_A_CHECK = ("--tq-baseline", "--tq-deployment", "--tq-service", "--tq-change", "--tq-judge")


def _split_options(options: Namespace) -> tuple[list[str], Namespace]:
    """Return the options of every run, and those that the check itself reads."""
    parser = ArgumentParser("tqconf check", add_help=False, allow_abbrev=False)
    for name in ("--tq-report", "--tq-model-config"):
        parser.add_argument(name, type=lambda text: Path(text).expanduser().absolute())
    own, others = parser.parse_known_args(options.pytest)
    if refused := [word for word in others if word.partition("=")[0] in _NOT_FOR_A_CHECK]:
        raise BadInput(f"a check judges one file as it is, so it does not take {refused[0]}")
    ours = [f"--tq-deployment={options.file}", *([f"--tq-service={options.service}"] if options.service else [])]
    ours += [f"--tq-model-config={own.tq_model_config}"] if own.tq_model_config else []
    return [*others, *ours], own


def _of_the_deployment(whole: Report, inputs: DeploymentInputs) -> Report:
    """Return the report with only the deployment's own cases. The others tell which further faults the build has."""
    launch = inputs.launch
    report = replace(whole, results=[result for result in whole.results if result.variant == GIVEN])
    program = launch.recipe.launch or launch.recipe.engine.installed_launch
    report.subject = whole.subject | {"command": shlex.join([*program, *launch.recipe.arguments])}
    if launch.installed.launch:  # to a run, a program that is only served is "server"
        report.subject["name"] = launch.installed.launch[0]
    report.deployment = CheckedDeployment(
        launch.path.name, inputs.model.source if inputs.model else "", list(launch.notes)
    )
    if report.complete and not report.tested_another_subject:
        reached = {result.fault for result in report.failures()}
        others = {result.fault for result in whole.failures() if result.fault and result.fault not in reached}
        report.deployment.faults_not_reached = sorted(others)
    return report


def _add_remedies(report: Report, inputs: DeploymentInputs, commands: Commands, arguments: list[str]) -> None:
    """Look for changes that mend the failures. One that makes the deployment safe comes before one that does not."""
    assert report.deployment
    assert inputs.model
    model, recipe = inputs.model, inputs.recipe

    def questions(variant: Variant, results: VariantResults) -> list[str]:
        changed = applied(recipe, variant)
        return [one.found for one in faults_not_looked_for(changed, model, results.results, True, commands)]

    given = VariantResults.of(report, GIVEN)
    lasting = [one.found for one in report.open_questions if one.found not in questions((), given)]
    remedies = {
        variant: Remedy(
            change=", ".join(fallback.name for fallback in variant),
            gives_up="; and ".join(fallback.gives_up for fallback in variant),
            cases_passed=results.passed,
            still_open=[*results.why_inconclusive, *questions(variant, results), *lasting],
        )
        for variant, results in find_remedies(inputs, given, arguments).items()
    }
    ranked = sorted(remedies, key=lambda variant: len(remedies[variant].still_open))
    report.deployment.remedies = [remedies[variant] for variant in ranked]
    if ranked:
        report.deployment.diff = describe_change(inputs.launch, applied(inputs.launch.recipe, ranked[0]))


def main(options: Namespace) -> int:
    arguments, own = _split_options(options)
    folder: Path | None = own.tq_report
    if folder:
        remove_report(folder)
    inputs = DeploymentInputs.of(read_launch(options.file, options.service), own.tq_model_config)
    processes = ["-n", "2"] if len(os.sched_getaffinity(0)) > 1 and not inputs.recipe.launch else []
    try:
        whole = run_with_progress("checking", [*processes, *arguments, "--tq-judge=with-known-faults"], folder)
    finally:
        if folder:  # that report's verdict is on the whole build's cases too
            remove_report(folder)
    report = _of_the_deployment(whole, inputs)
    if folder:
        write_report(report, folder)
    print(check_screen.verdict(report), flush=True)
    if report.verdict == "fail":
        commands = Commands.of(options.file, options.service, options.pytest, is_check=True, on_canary=False)
        _add_remedies(report, inputs, commands, [*arguments, "--tq-judge=only"])
        if folder:
            write_report(report, folder)
        print(check_screen.remedies(report))
    return EXIT_CODES[report.verdict]
