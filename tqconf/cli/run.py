"""`tqconf run`: pytest on the installed cases, whatever the current folder holds."""

import os
from pathlib import Path

import pytest

from tqconf.paths import ROOT
from tqconf.report.model import BAD_USAGE


def run(arguments: list[str]) -> int:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tqconf", "pytest")
    isolated = [
        *("-c", str(Path(__file__).with_name("pytest.ini")), f"--rootdir={ROOT}", f"--confcutdir={ROOT}"),
        *("--noconftest", "-p", "tqconf.plugin", "-o", f"cache_dir={cache}"),
    ]
    status = pytest.main([*isolated, *arguments])
    return BAD_USAGE if status == pytest.ExitCode.USAGE_ERROR else int(status)
