"""`tqconf check FILE -- OPTIONS`: judge one deployment on the installed build, and find what makes it safe."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tqconf.cli import check_screen
from tqconf.deploy.check import add_comparison, add_remedies, judge_deployment
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.launch_files.supplied import OPTION, as_options
from tqconf.recipes.open_questions import Commands
from tqconf.recipes.recipe_files import read_launch
from tqconf.report.files import remove_report, write_report
from tqconf.report.junit import write_junit
from tqconf.report.model import EXIT_CODES, REFUSES_FLAGS
from tqconf.text.bad_input import BadInput

_NOT_FOR_A_CHECK = ("--tq-baseline", "--tq-deployment", "--tq-service", "--tq-change", "--tq-marked")


def _split_options(options: Namespace) -> tuple[list[str], Namespace]:
    """Return the options of every run, and those that the check itself reads."""
    parser = ArgumentParser("tqconf check", add_help=False, allow_abbrev=False)
    for names in (["--tq-report"], ["--tq-model-config"], ["--junitxml", "--junit-xml"]):
        parser.add_argument(*names, type=lambda text: Path(text).expanduser().absolute())
    parser.add_argument(OPTION, action="append", default=[])
    own, others = parser.parse_known_args(options.pytest)
    if refused := [word for word in others if word.partition("=")[0] in _NOT_FOR_A_CHECK]:
        raise BadInput(f"a check judges one file as it is, so it does not take {refused[0]}")
    if not options.compare and any(word.partition("=")[0] == "--tq-text" for word in others):
        raise BadInput("--tq-text is for measuring quality: add --compare, before the --")
    ours = [f"--tq-deployment={options.file}", *([f"--tq-service={options.service}"] if options.service else [])]
    ours += [f"--tq-model-config={own.tq_model_config}"] if own.tq_model_config else []
    return [*others, *ours, *as_options(own.tq_set)], own


def main(options: Namespace) -> int:
    options.pytest[:0] = as_options(options.tq_set)  # it may stand on either side of --
    arguments, own = _split_options(options)
    folder: Path | None = own.tq_report
    if folder:
        remove_report(folder)
    if own.junitxml:
        own.junitxml.unlink(missing_ok=True)
    launch = read_launch(options.file, options.service, own.tq_set, command=options.command_line)
    inputs = DeploymentInputs.of(launch, own.tq_model_config)
    report = judge_deployment(inputs, arguments, folder)
    if folder:
        write_report(report, folder)
    if own.junitxml:
        write_junit(report, own.junitxml)
    print(check_screen.verdict(report), flush=True)
    commands = Commands.of(options.file, options.service, options.pytest, is_check=True, on_canary=False)
    if report.verdict == "fail" and not any(REFUSES_FLAGS in result.facts for result in report.results):
        add_remedies(report, inputs, commands, arguments, all_changes=options.all_changes)
        if folder:
            write_report(report, folder)
        print(check_screen.remedies(report), flush=True)
    if options.compare and add_comparison(report, inputs, commands, arguments, folder):
        if folder:
            write_report(report, folder)
        print(check_screen.comparison(report))
    return EXIT_CODES[report.verdict]
