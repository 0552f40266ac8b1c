"""`tqconf repro SLUG_OR_CASE`: a report under the headings of vLLM's bug template, or a script that needs only vLLM."""

import difflib
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from tqconf.cli.bug_report import bug_report, where_to_report
from tqconf.plugin.stale import files_named_in
from tqconf.recipes.recipe_files import read_launch
from tqconf.report import summary
from tqconf.report.model import EXIT_CODES
from tqconf.runner.case_arguments import case_arguments
from tqconf.runner.runs import run_cases
from tqconf.scripts.assembly import assemble, scripted_faults
from tqconf.spec.catalog import faults
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import replace_file

# Python looks in a script's own folder first, so a script with one of these names would import itself.
_IMPORTED_NAMES = {*sys.stdlib_module_names, "numpy", "pytest", "torch", "transformers", "triton", "vllm"}


def _why_no_script(what: str) -> str:
    slug = what.lower()
    listing = f"These faults have a script: {', '.join(scripted_faults())}"
    if "::" in what:
        return f"--script takes a fault's name, not a case id. {listing}"
    if slug not in faults():
        close = difflib.get_close_matches(slug, {*faults(), *scripted_faults()}, 1)
        return f"{what!r} is no fault's name" + (f"; did you mean {close[0]}?" if close else f". {listing}")
    instead = f"`tqconf repro {slug}` runs its case" if faults()[slug].case else "only a log shows it"
    return f"{slug} has no script: {instead}. {listing}"


def _write_script(what: str, path: Path) -> None:
    if what.lower() not in scripted_faults():
        raise BadInput(_why_no_script(what))
    if path.suffix != ".py":
        raise BadInput(f"--script {path}: the name has to end in .py, or pytest will not run it")
    if path.stem in _IMPORTED_NAMES:
        raise BadInput(f"--script {path}: it would hide the module {path.stem}; choose another name")
    script = assemble(what.lower())
    if not os.path.lexists(path):
        replace_file(path, script)
    elif not path.is_file() or path.read_bytes() != script.encode():
        raise BadInput(f"{path} exists and is not this script: remove it, or choose another name")
    print(f"Wrote {path}. Run it where vLLM has a GPU: python {shlex.quote(str(path))}")
    print("It exits with 1 while the fault is there, 0 once it is fixed, and 2 if it could not judge.")


def main(options: Namespace) -> int:
    if options.service and not options.launch_file:
        raise BadInput("--service chooses a server of --launch-file, which is not given")
    if options.script:
        if options.launch_file:
            raise BadInput("--script writes no bug report, so it has no use for --launch-file")
        if options.pytest:
            raise BadInput(f"--script runs nothing, so it has no use for {shlex.join(options.pytest)}")
        _write_script(options.what, options.script)
        return 0
    recipe = read_launch(options.launch_file, options.service).recipe if options.launch_file else None
    report = run_cases(case_arguments(options.what, options.pytest), files_named_in(options.pytest).tq_report)
    if report.failures() and not report.tested_another_subject:
        print(bug_report(report, recipe))
        print(f"\n{where_to_report(report)}", file=sys.stderr)
        if not recipe and "command" not in report.subject:
            print("To put your server's command into the report, add --launch-file FILE.", file=sys.stderr)
    else:
        answer = "It does not reproduce." if report.verdict == "pass" else "It could not be run."
        print(answer, summary.headline(report))
    return EXIT_CODES[report.verdict]
