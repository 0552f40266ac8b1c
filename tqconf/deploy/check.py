"""Judge one deployment on the installed build, and add to its report what makes it safe."""

import shlex
from dataclasses import replace
from pathlib import Path

from tqconf.deploy.comparing import compare_cache_types
from tqconf.deploy.judging import JUDGING_CASES, VariantResults, processes_for, run_with_progress
from tqconf.deploy.remedies import RemedySearch, features_lost
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.launch_files.changes import describe_change
from tqconf.recipes.open_questions import Commands, faults_not_looked_for, why_it_cannot_be_checked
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


def _flags_of(variant: Variant) -> str:
    return ", ".join(workaround.name for workaround in variant)


def add_remedies(
    report: Report, inputs: DeploymentInputs, commands: Commands, arguments: list[str], *, all_changes: bool
) -> None:
    """Look for changes that mend the failures. One that makes the deployment safe comes before one that does not."""
    assert report.deployment
    assert inputs.model
    model, given = inputs.model, VariantResults.of(report, GIVEN)

    def questions(variant: Variant, results: VariantResults) -> list[str]:
        changed = applied(inputs.recipe, variant)
        return [one.found for one in faults_not_looked_for(changed, model, results.results, True, commands)]

    lasting = [one.found for one in report.open_questions if one.found not in questions((), given)]

    def remedy(variant: Variant, results: VariantResults) -> Remedy:
        return Remedy(
            change=_flags_of(variant),
            gives_up="; and ".join(workaround.gives_up for workaround in variant),
            cases_passed=results.passed,
            still_open=[*results.why_inconclusive, *questions(variant, results), *lasting],
        )

    def is_enough(variant: Variant, results: VariantResults) -> bool:
        return not all_changes and set(remedy(variant, results).still_open) <= {*lasting, *given.why_inconclusive}

    search = RemedySearch(inputs, arguments, is_enough, report.scope.emulated)
    search.run(given)
    remedies = {variant: remedy(variant, results) for variant, results in search.found.items()}
    ranked = sorted(remedies, key=lambda variant: (len(remedies[variant].still_open), search.harshness(variant)))
    report.deployment.remedies = [remedies[variant] for variant in ranked]
    report.deployment.untried_changes = list(map(_flags_of, search.untried))
    report.deployment.faults_once_it_fits = search.further_faults
    if ranked:
        kept = set().union(*map(features_lost, [*ranked, *search.untried])) - features_lost(ranked[0])
        report.deployment.remedies[0] = replace(remedies[ranked[0]], keeps=" and ".join(sorted(kept)))
        report.deployment.diff = describe_change(inputs.launch, applied(inputs.launch.recipe, ranked[0]))


def add_comparison(
    report: Report, inputs: DeploymentInputs, commands: Commands, arguments: list[str], folder: Path | None
) -> bool:
    """Compare the types of cache, and tell whether that was possible. If not, the report already says why."""
    assert report.deployment
    if report.problems or any(why_it_cannot_be_checked(inputs, commands, is_changed=True)):
        return False
    report.deployment.comparison = compare_cache_types(inputs, arguments, folder)
    return True


def judge_deployment(inputs: DeploymentInputs, arguments: list[str], folder: Path | None) -> Report:
    """Run the deployment's cases, and return the report that has the verdict. `folder` gets the servers' logs."""
    cases = [*JUDGING_CASES, "--tq-marked=shows_a_known_fault"]
    try:
        whole = run_with_progress("checking", [*processes_for(inputs.recipe), *arguments, *cases], folder)
    finally:
        if folder:  # that report's verdict is on the whole build's cases too
            remove_report(folder)
    return _of_the_deployment(whole, inputs)
