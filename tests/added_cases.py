"""A copy of the project in which the served cases are those that a test has written."""

import shutil

from tests.support import ROOT

IMPORTS = """
import os, pathlib, pytest
from tqconf.plugin.markers import asks_control, judges_deployments, large, needs, ranks_variants, requirement
from tqconf.spec.needs import Need
"""


def project_with_cases(folder, source):
    """Return the variables with which `python -m tqconf` runs the copy, from any folder but a checkout."""
    copy = folder / "project"
    for name in ("tqconf", "fixtures", "reference_kernels", "suites"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("test_*"))
    (copy / "suites" / "e2e" / "test_added.py").write_text(IMPORTS + source)
    return {"PYTHONPATH": str(copy)}
