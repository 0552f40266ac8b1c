"""What `tqconf repro` prints for a failure: Markdown under the headings of vLLM's bug template."""

import shlex
import sys

from tqconf.builds.collect_env import collect_env
from tqconf.builds.installing import locate
from tqconf.builds.patching import fit
from tqconf.recipes.launch_files.recipe_yaml import DEFAULT_LAUNCH
from tqconf.report import summary, tables
from tqconf.report.markdown import block
from tqconf.report.model import Report
from tqconf.scripts.assembly import assemble, scripted_faults
from tqconf.servers.engines.base import Recipe
from tqconf.spec.catalog import Fault, faults
from tqconf.spec.patches import VllmPatch, patches
from tqconf.spec.target import kind_of
from tqconf.text.output import redacted
from tqconf.text.redaction import redact_settings

NEW_ISSUE = "https://github.com/vllm-project/vllm/issues/new/choose"


def _fault_of(report: Report) -> Fault | None:
    return faults().get(report.failures()[0].fault or "")


def _package_of(report: Report) -> str | None:
    """Return the installed package that was tested. A server that the suite only talks to has none."""
    return kind_of(report.subject["name"]).package


def where_to_report(report: Report) -> str:
    fault = _fault_of(report)
    kind = kind_of(report.subject["name"])
    is_served_by_vllm = fault and fault.engine == Fault.engine and not kind.adapter
    if not (kind.package or is_served_by_vllm):
        related = f" Read {fault.link} first." if fault and fault.link else ""
        return f"Open an issue with the project that made this build.{related}"
    if fault and fault.fixed_in:
        return (
            f"vLLM {fault.fixed_in} has the fix, so upgrade. Only if your build is as new, open an issue: {NEW_ISSUE}"
        )
    if fault and fault.open_issue:
        return f"Comment on {fault.open_issue}, the open issue for this fault. If it has been closed, open a new issue."
    return f"No open issue is known for this. Search vLLM's issues, and then open one: {NEW_ISSUE}"


def _title(report: Report) -> str:
    if fault := _fault_of(report):
        first_sentence = fault.summary.partition(". ")[0].removesuffix(".")
        return f"TurboQuant: {first_sentence}" if fault.blames_turboquant else first_sentence
    first = report.failures()[0]
    return (
        f"`{summary.short(first.id).partition('[')[0]}` of the TurboQuant conformance suite fails with {first.symptom}"
    )


def _folded(title: str, content: str) -> str:
    return f"<details>\n<summary>{title}</summary>\n\n{content}\n\n</details>"


def _environment(report: Report) -> list[str]:
    about = "\n".join(f"{name}: {value}" for name, value in tables.about(report).items())
    own = [_folded("The output of <code>vllm collect-env</code>", block(collect_env()))] if _package_of(report) else []
    emulated = f"This run was emulated: the build's own code ran on a CPU, as for {report.scope.target}."
    ask_for_gpu = "<!-- Say here on which GPU and driver you saw the fault. -->"
    return [
        *([emulated, ask_for_gpu] if report.scope.emulated else []),
        *own,
        _folded("Build and machine", block(about)),
    ]


def _description(fault: Fault | None) -> list[str]:
    if fault is None:
        return ["A TurboQuant conformance case fails."]
    file, _, function = fault.at_fault.partition("::")
    place = f"The fault is in `{function}`, in `vllm/{file}`." if file else ""
    return [fault.users_see, fault.summary, place, f"Related: {fault.link}" if fault.link else ""]


def _command(report: Report, recipe: Recipe | None) -> list[str]:
    command = report.subject.get("command")
    if recipe:
        variables = [
            f"{name}={shlex.quote(value)}" for name, value in redact_settings(dict(recipe.environment)).items()
        ]
        command = " ".join([*variables, shlex.join([*(recipe.launch or DEFAULT_LAUNCH.split()), *recipe.arguments])])
    return ["My server is started with:", block(command, "sh")] if command else []


def _reproduction(report: Report, fault: Fault | None) -> list[str]:
    parts, purpose = [], "To reproduce it"
    if fault and fault.slug in scripted_faults():
        purpose = "To run the case that found it"
        parts = [
            "This script needs only vLLM and a GPU. It exits with 1 while the fault is there, "
            "and also runs under pytest.",
            _folded(f"test_{fault.slug.replace('-', '_')}.py", block(assemble(fault.slug).rstrip(), "python")),
        ]
    return [
        *parts,
        f"{purpose}, install turboquant-conformance beside vLLM.",
        block(summary.rerun_command(report.failures()[0], report.scope)),
        block("\n\n".join([*summary.findings(report), summary.headline(report)])),
    ]


def _fix(patch: VllmPatch, package: str) -> list[str]:
    fitting = fit(locate(sys.executable, package), [patch])
    if fitting.applied:
        return [f'This build has the patch "{patch.title}" already, so the cause may lie elsewhere.']
    if fitting.misfits:
        diff = "The patch for this does not fit this build."
    elif redacted(fitting.diff()) != fitting.diff():
        diff = f"Hiding secrets would damage the diff, so it is left out. `tqconf patch {patch.mends[0]}` prints it."
    else:
        diff = block(fitting.diff().removesuffix("\n"), "diff")
    return ["### Proposed fix", f"**{patch.title}**", *patch.paragraphs, "This run did not try the patch.", diff]


def bug_report(report: Report, recipe: Recipe | None) -> str:
    """Return the report on a run's first failure. `recipe` is the user's own server."""
    fault, package = _fault_of(report), _package_of(report)
    parts = [
        f"<!-- {where_to_report(report)} -->",
        f"# [Bug]: {_title(report)}",
        "### Your current environment",
        *_environment(report),
        "### \N{BUG} Describe the bug",
        *_description(fault),
        *_command(report, recipe),
        *_reproduction(report, fault),
        *(_fix(patches()[fault.patch], package) if fault and fault.patch and package else []),
    ]
    return "\n\n".join(filter(None, parts))
