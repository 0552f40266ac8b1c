"""`tqconf repro SLUG_OR_CASE`: the headings are those of vLLM's bug template."""

from argparse import Namespace

from tqconf.cli.case_arguments import case_arguments
from tqconf.cli.run import run_cases
from tqconf.report import summary, tables
from tqconf.report.markdown import block
from tqconf.report.model import EXIT_CODES, Report
from tqconf.spec.catalog import faults


def _bug_report(report: Report) -> str:
    failed = report.failures()
    environment = "\n".join(f"{name}: {value}" for name, value in tables.about(report).items())
    fault = faults().get(failed[0].fault or "")
    emulated = " This run was emulated: the build's own code ran on a CPU." if report.scope.emulated else ""
    parts = [
        "### Your current environment",
        f"<details>\n<summary>Build and machine</summary>\n\n{block(environment)}\n\n</details>",
        "### \N{BUG} Describe the bug",
        f"{fault.summary} {fault.link}" if fault else "A TurboQuant conformance case fails.",
        f"To reproduce it, install turboquant-conformance beside vLLM.{emulated}",
        block(summary.rerun_command(failed[0].id, report.scope)),
        block("\n\n".join([*summary.findings(report), summary.headline(report)])),
    ]
    return "\n\n".join(parts)


def main(options: Namespace) -> int:
    report = run_cases(case_arguments(options.what, options.pytest))
    if report.failures():
        print(_bug_report(report))
    else:
        answer = "It does not reproduce." if report.verdict == "pass" else "It could not be run."
        print(answer, summary.headline(report))
    return EXIT_CODES[report.verdict]
