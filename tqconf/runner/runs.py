"""Run pytest on the installed cases, whatever the current folder holds."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pytest

from tqconf.outcomes.errors import HarnessError
from tqconf.paths import CACHE, ROOT
from tqconf.plugin.stale import remove_earlier_report
from tqconf.report.files import read_report
from tqconf.report.model import BAD_USAGE, EXIT_CODES, Report
from tqconf.text.bad_input import BadInput


def run(arguments: list[str]) -> int:
    remove_earlier_report(arguments)  # pytest may refuse an argument before it has loaded the plugin
    isolated = [
        *("-c", str(Path(__file__).with_name("pytest.ini")), f"--rootdir={ROOT}", f"--confcutdir={ROOT}"),
        *("--noconftest", "-p", "xdist", "-p", "tqconf.plugin", "-o", f"cache_dir={CACHE / 'pytest'}"),
    ]
    try:
        status = pytest.main([*isolated, *arguments])
    except OSError as error:  # before pytest has loaded the plugin, as with too few file descriptors
        print(f"ERROR: {error}", file=sys.stderr)
        return EXIT_CODES["incomplete"]
    return BAD_USAGE if status == pytest.ExitCode.USAGE_ERROR else int(status)


def run_cases(
    arguments: Sequence[str],
    folder: Path | None = None,
    *,
    python: str = sys.executable,
    search_path: Sequence[Path] = (),
    environment: Mapping[str, str] = os.environ,
    output: IO[Any] | int = 2,
) -> Report:
    """Start `tqconf run` in a process of its own, which talks on standard error, and return its report."""
    inherited = [os.path.abspath(entry) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    variables = {**environment, "PYTHONPATH": os.pathsep.join([*map(str, search_path), *inherited])}
    # With -m, a checkout of vLLM in the current folder would come before the build under test.
    program = "import sys; del sys.path[0]; from tqconf.cli import main; sys.exit(main())"
    with tempfile.TemporaryDirectory(prefix="tqconf-") as scratch:
        report = (folder or Path(scratch)) / "report.json"
        report.unlink(missing_ok=True)
        command = [python, "-c", program, "run", *arguments, f"--tq-report={report.parent}"]
        with subprocess.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT) as process:
            try:
                process.wait()
            except KeyboardInterrupt:
                process.terminate()
                raise
        if process.returncode == BAD_USAGE:
            raise BadInput("`tqconf run` did not accept its arguments")
        if not report.exists():
            raise HarnessError(f"`tqconf run` ended with status {process.returncode}, and wrote no report")
        return read_report(report)
