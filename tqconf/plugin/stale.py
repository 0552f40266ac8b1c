"""Remove what an earlier run left, so that its verdict cannot be taken for this run's."""

import argparse
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tqconf.report.files import remove_report, report_file
from tqconf.report.model import SAVED_SUFFIX, SAVED_TRAFFIC


def files_named_in(arguments: Sequence[str]) -> argparse.Namespace:
    """Return the paths that a run's arguments give for its report and what goes with it. Each may be None."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in (["--tq-report"], ["--tq-baseline"], ["--tq-replay"], ["--junitxml", "--junit-xml"]):
        parser.add_argument(*names, nargs="?", type=lambda text: Path(text).expanduser() if text else None)
    with suppress(ValueError):  # quotes that do not close
        arguments = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *arguments]
    return parser.parse_known_args(list(map(str, arguments)))[0]


def remove_earlier_report(arguments: Sequence[str]) -> None:
    """Remove the report, logs and JUnit file that these arguments name, even if pytest cannot parse them.

    A report that is also the baseline stays, since the user still needs it. That run is refused.
    """
    named = files_named_in(arguments)
    if not named.tq_report:
        return
    if named.tq_baseline and report_file(named.tq_baseline).resolve() == (named.tq_report / "report.json").resolve():
        return
    remove_report(named.tq_report)
    with suppress(OSError):
        saved = [] if named.tq_replay else named.tq_report.glob(f"{SAVED_TRAFFIC}/*{SAVED_SUFFIX}")
        for file in [*named.tq_report.glob("logs/[0-9]*-*.log"), *saved, *filter(None, [named.junitxml])]:
            if file.is_file():
                file.unlink()
