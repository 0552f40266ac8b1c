"""Installed as users install it, and run away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, Ran


def output(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment_over(python, folder, hidden=()):
    """A new environment that has another's packages, except this project and the hidden ones, as links."""
    output(sys.executable, "-m", "venv", folder)
    (theirs,), (ours,) = (root.glob("lib/*/site-packages") for root in (Path(python).parents[1], folder))
    output(folder / "bin" / "pip", "uninstall", "--yes", "setuptools")  # vLLM pins its own
    for entry in theirs.iterdir():
        dropped = any(name in entry.name for name in ("turboquant", "tqconf", "_virtualenv", *hidden))
        if not dropped and not (ours / entry.name).exists():
            (ours / entry.name).symlink_to(entry)
    return folder / "bin"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is now."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("pyproject.toml", "README.md", "Makefile", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("fixtures", "reference_backend", "reference_kernels", "suites", "tests", "tools", "tqconf"):
        shutil.copytree(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        output(*git, *command, cwd=folder)
    return folder


def test_from_a_git_url(clone, tmp_path):
    programs = environment_over(sys.executable, tmp_path / "env")
    output(programs / "pip", "install", "--no-deps", f"git+file://{clone}")

    ran = Ran(
        tmp_path, "--tq-subject=reference", "-k", "slot_size or replayed_verify", command=[programs / "tqconf", "run"]
    )

    assert ran.status == 0, ran.output
    assert ran.report["results"][0]["id"].startswith("suites/engine/test_graphs.py::")
