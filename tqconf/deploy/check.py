"""Judge one deployment on the installed build, and add to its report what makes it safe."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from tqconf.deploy.judging import JUDGING_CASES, VariantResults, run_with_progress
from tqconf.deploy.remedies import find_remedies
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.launch_files.changes import describe_change
from tqconf.recipes.open_questions import Commands, faults_not_looked_for
from tqconf.recipes.variants import Variant, applied
from tqconf.report.files import remove_report
from tqconf.report.model import CheckedDeployment, Remedy, Report
from tqconf.servers.server_spec import GIVEN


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


def add_remedies(report: Report, inputs: DeploymentInputs, commands: Commands, arguments: list[str]) -> None:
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
            change=", ".join(workaround.name for workaround in variant),
            gives_up="; and ".join(workaround.gives_up for workaround in variant),
            cases_passed=results.passed,
            still_open=[*results.why_inconclusive, *questions(variant, results), *lasting],
        )
        for variant, results in find_remedies(inputs, given, arguments, emulated=report.scope.emulated).items()
    }
    ranked = sorted(remedies, key=lambda variant: len(remedies[variant].still_open))
    report.deployment.remedies = [remedies[variant] for variant in ranked]
    if ranked:
        report.deployment.diff = describe_change(inputs.launch, applied(inputs.launch.recipe, ranked[0]))


def judge_deployment(inputs: DeploymentInputs, arguments: list[str], folder: Path | None) -> Report:
    """Run the deployment's cases, and return the report that has the verdict. `folder` gets the servers' logs."""
    processes = ["-n", "2"] if len(os.sched_getaffinity(0)) > 1 and not inputs.recipe.launch else []
    cases = [*JUDGING_CASES, "--tq-marked=shows_a_known_fault"]
    try:
        whole = run_with_progress("checking", [*processes, *arguments, *cases], folder)
    finally:
        if folder:  # that report's verdict is on the whole build's cases too
            remove_report(folder)
    return _of_the_deployment(whole, inputs)
