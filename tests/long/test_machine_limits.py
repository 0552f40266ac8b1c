"""Whole runs on a machine that is short of something, with a real llama-server."""

import subprocess
import sys

import pytest

from tests import llama
from tests.support import Ran, unavailable

pytestmark = pytest.mark.verdicts

SAVES_A_SLOT = "-k", "cache_has_the_types"
RUN = sys.executable, "-m", "tqconf", "run"


def after(lines):
    """Python would keep bytecode that a limit has cut short, and fail on it in each later test."""
    return "bash", "-ec", f'{lines}; PYTHONDONTWRITEBYTECODE=1 exec "$@"', "bash", *RUN


def recipe(folder):
    return f"--tq-recipe={llama.recipe(folder, f'-c 512 {llama.QUANTIZED}')}"


def test_limit_on_the_size_of_files_is_named_and_leaves_no_earlier_report(tmp_path):
    assert Ran(tmp_path, recipe(tmp_path), *SAVES_A_SLOT).status == 0

    ran = Ran(tmp_path, recipe(tmp_path), *SAVES_A_SLOT, command=after("ulimit -f 6"))

    assert (ran.status, "ulimit -f" in ran.output) == (3, True), ran.output
    assert not (ran.folder / "report.json").exists() or ran.report["verdict"] == "incomplete"


def test_worker_that_cannot_write_names_the_cause(tmp_path):
    ran = Ran(tmp_path, "--tq-subject=reference", "suites/kernels/test_format.py", command=after("ulimit -f 6"))

    assert (ran.status, "ulimit -f" in ran.output) == (3, True), ran.output


def test_slot_that_a_full_disk_cuts_short_is_no_wrong_cache_type(tmp_path):
    in_namespace = "unshare", "--map-root-user", "--mount"
    if subprocess.run([*in_namespace, "true"]).returncode:
        unavailable("a small disk needs a mount namespace")
    (small := tmp_path / "small").mkdir()
    command = *in_namespace, *after(f"mount -t tmpfs -o size=64k small {small}")

    ran = Ran(tmp_path, recipe(tmp_path), *SAVES_A_SLOT, command=command, TMPDIR=str(small))

    assert (ran.status, f"The disk of {small} is full" in ran.output) == (3, True), ran.output
