"""Run cases on a copy of a build, and reuse the report while nothing has changed. `matrix` and `bisect` both do."""

import os
import re
import tempfile
from pathlib import Path

from tqconf.builds.commits import Commit
from tqconf.builds.installing import (
    SUITE_PACKAGES,
    Build,
    apply_patch,
    copy_package,
    digest,
    link_suite,
    locate,
    state_of,
    state_of_environment,
)
from tqconf.machine.gpus import visible_gpus
from tqconf.paths import FIXTURES, SUITES, own_folder_of
from tqconf.report.files import read_report
from tqconf.report.model import Report
from tqconf.runner.runs import run_cases

# Any other variable may be one that a plugin reads.
_OF_THE_SESSION = re.compile(r"_|OLDPWD|SHLVL|COLUMNS|LINES|TERM\w*|(SSH|TMUX|XDG_SESSION|GITHUB|RUNNER|ACTIONS)\w*")


def _inputs(python: str, change: str | None, arguments: list[str]) -> str:
    """Return a digest of all that a verdict depends on: the environment, the suite, the options and the GPUs."""
    named = [Path(word.partition("=")[2] or word) for word in arguments]
    files = [path / "report.json" if path.is_dir() else path for path in named if os.path.exists(path)]
    own_cases = filter(None, (own_folder_of(Path(word.partition("::")[0]).resolve()) for word in arguments))
    variables = sorted(item for item in os.environ.items() if not _OF_THE_SESSION.fullmatch(item[0]))
    gpus = [(gpu.uuid, gpu.name, gpu.driver) for gpu in visible_gpus()]
    suite = state_of(*SUITE_PACKAGES, SUITES, FIXTURES, *files, *own_cases)
    return digest(python, state_of_environment(python), change, arguments, variables, gpus, suite)


def report_on(
    build: Build, arguments: list[str], folder: Path, *, diff: str | None = None, commit: Commit | None = None
) -> Report:
    """Run cases on a build's vLLM: as it is, with a diff applied, or with the Python code of a commit."""
    python = build.prepare_python()
    key = _inputs(python, digest(diff, commit and commit.hash), arguments)
    stamp = folder / "key"
    if stamp.is_file() and stamp.read_text() == key and (folder / "report.json").is_file():
        return read_report(folder)
    stamp.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="tqconf-") as name:
        scratch = Path(name)
        link_suite(scratch)
        installed = locate(python, "vllm")
        copy = commit.write_package(installed, scratch) if commit else copy_package(installed, scratch)
        if diff:
            apply_patch(diff, copy)
        programs = os.pathsep.join([str(build.venv / "bin" if build.venv else Path(python).parent), os.environ["PATH"]])
        environment = {**os.environ, "PATH": programs}
        arguments = ["--tq-subject=vllm", *arguments]
        report = run_cases(arguments, folder, python=python, search_path=[scratch], environment=environment)
    if report.complete:
        stamp.write_text(key)
    return report
