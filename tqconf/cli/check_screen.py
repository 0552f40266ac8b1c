"""What `tqconf check` prints."""

import shlex
import textwrap
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from tqconf.cli.judging import VariantResults
from tqconf.cli.remedies import Remedies
from tqconf.report.causes import causes_of
from tqconf.report.model import Report, Verdict
from tqconf.report.summary import rerun_command, what_and_where
from tqconf.servers.checked import Checked
from tqconf.servers.launch_files.changes import describe_change
from tqconf.servers.launch_files.launch import Launch
from tqconf.servers.variants import Variant, applied
from tqconf.spec.catalog import faults

WIDTH = 120
_WORDS: dict[Verdict, str] = {"pass": "SAFE", "fail": "UNSAFE", "incomplete": "COULD NOT TELL"}


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    report: Report  # with only the deployment's own cases
    judgement: VariantResults
    faults_of_the_build: list[str]
    mistakes: list[str]  # that can be seen in the file


def _field(name: str, text: str) -> str:
    indent = {"initial_indent": f"{name + ':':<13} ", "subsequent_indent": " " * 14}
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False, **indent)  # type: ignore[arg-type]


def _other_build(launch: Launch, version: str | None) -> str | None:
    """Name the build that the file runs, unless that is the one which was checked."""
    if launch.image:
        return f"the image {launch.image}"
    if launch.version and launch.version != version:
        return f"version {launch.version}"
    if launch.recipe.launch not in (launch.installed.launch, launch.recipe.engine.installed_launch):
        return shlex.join(launch.recipe.launch)
    return None


def _command_in_image(launch: Launch, options: Namespace) -> list[str]:
    if not launch.image:
        return []
    file = Path(options.file).absolute() if Path(options.file).exists() else None
    mounts = ["-v", f"{file.parent}:{file.parent}:ro"] if file else []
    on_gpu = [] if "--tq-device=cpu" in options.pytest else ["--gpus", "all", "--ipc", "host"]
    service = ["--service", options.service] if options.service else []
    check = ["check", str(file or options.file), *service, *(["--", *options.pytest] if options.pytest else [])]
    run = [*on_gpu, *mounts, "--entrypoint", "/suite/tools/run-in-image.sh", launch.image, *check]
    return ["To check that image, in a checkout of the suite:", f'  docker run --rm -v "$PWD:/suite" {shlex.join(run)}']


def _headline(launch: Launch, verdict: Verdict, report: Report | None) -> str:
    if report and launch.installed.launch:  # to a report, a program that is only served is "server"
        report = replace(report, subject=report.subject | {"name": launch.installed.launch[0]})
    where = f" on {what_and_where(report)}" if report else ""
    other = _other_build(launch, report.subject.get("version") if report else None)
    return f"{_WORDS[verdict]}: {launch.path.name}{where}" + (
        f"; the file runs {other}, which was not checked" if other else ""
    )


def not_run(launch: Launch, reasons: list[str], options: Namespace) -> str:
    lines = [_headline(launch, "incomplete", None), *(_field("reason", reason) for reason in reasons)]
    return "\n".join([*lines, *_command_in_image(launch, options)])


def _faults(answer: Answer) -> list[str]:
    lines = []
    for cause in causes_of(answer.report):
        first = cause.cases[0]
        lines += [
            "",
            f"{cause.name}  {cause.link}".strip(),
            textwrap.indent(textwrap.fill(cause.users_see, WIDTH), "  "),
        ]
        if not cause.is_named:
            lines += [f"  found: {first.message}", f"  rerun: {rerun_command(first.id, answer.report.scope)}"]
    return lines


def _other_faults(answer: Answer) -> list[str]:
    reached = {result.fault for result in answer.judgement.failures}
    others = [faults()[slug] for slug in sorted(answer.faults_of_the_build) if slug not in reached]
    unreached = ", ".join(fault.slug for fault in others if not fault.depends_on)
    possible = "; ".join(f"{fault.slug} needs {fault.depends_on}" for fault in others if fault.depends_on)
    lines = [_field("not reached", f"the build also has {unreached}")] if unreached else []
    return lines + ([_field("not known", possible)] if possible else [])


def _not_checked(launch: Launch, checked: Checked, report: Report) -> str:
    parts = ["the model's own weights", "whether it fits the GPU's memory", "speed"]
    if not any(result.is_served for result in report.results):
        parts.insert(0, "a real server, the recurrent state, sampling and real sizes, which need a GPU")
    else:
        parts += [f"{name} in a server" for name in report.scope.untested if not name.startswith("--")]
    if launch.recipe.settings.speculation and launch.recipe.settings.batches:
        parts.append("a prompt of one token beside other requests")
    if launch.recipe.settings.gpus > 1:
        parts.append("what the GPUs send each other")
    return "; ".join(parts + checked.left_out)


def verdict(launch: Launch, checked: Checked, answer: Answer, options: Namespace) -> str:
    report = answer.report
    lines = ["", _headline(launch, answer.verdict, report), *_command_in_image(launch, options), *_faults(answer), ""]
    if answer.verdict == "incomplete":
        lines += [_field("reason", doubt) for doubt in answer.judgement.doubts[:3]]
    lines += [_field("also wrong", mistake) for mistake in answer.mistakes]
    if settings := next((result.facts["settings"] for result in report.results if "settings" in result.facts), None):
        lines += [
            _field("settings", settings),
            _field("model", f"{launch.recipe.arguments[0]}: {checked.model_source}"),
        ]
    lines += [_field("note", note) for note in launch.notes]
    if answer.verdict == "pass":
        lines.append(_field("checked", f"{answer.judgement.passed} cases passed with these settings"))
    lines += [*_other_faults(answer), _field("not checked", _not_checked(launch, checked, report))]
    return "\n".join(lines)


def _cost(variant: Variant, indent: str = "") -> str:
    sentence = f"It gives up {'; and '.join(fallback.gives_up for fallback in variant)}."
    return textwrap.fill(sentence, WIDTH, initial_indent=indent, subsequent_indent=indent)


def remedies(launch: Launch, found: Remedies) -> str:
    if not found:
        return "\nNo change that was tried makes it safe. Use another build, or an unquantized cache."
    smallest, *others = found
    lines = [
        f"\nThe smallest change that makes it safe ({found[smallest].passed} cases pass with it):",
        describe_change(launch, applied(launch.recipe, smallest)),
        _cost(smallest),
        *(["\nThese were verified too:"] if others else []),
    ]
    for variant in others:
        lines += ["  " + ", ".join(fallback.name for fallback in variant), _cost(variant, indent="    ")]
    return "\n".join(lines)
