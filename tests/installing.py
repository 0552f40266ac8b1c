"""Install the working tree as users do, into an environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def output(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment_over(python, folder, hidden=()):
    """Make an environment that links to another's packages, except this project and the hidden ones."""
    output(sys.executable, "-m", "venv", folder)
    (theirs,), (ours,) = (root.glob("lib/*/site-packages") for root in (Path(python).parents[1], folder))
    output(folder / "bin" / "pip", "uninstall", "--yes", "setuptools")  # vLLM pins its own
    for entry in theirs.iterdir():
        dropped = any(name in entry.name for name in ("turboquant", "tqconf", "_virtualenv", *hidden))
        if not dropped and not (ours / entry.name).exists():
            (ours / entry.name).symlink_to(entry)
    return folder / "bin"


def clone(folder):
    """Make a repository of the working tree as it is now."""
    folder.mkdir(exist_ok=True)
    for name in ("pyproject.toml", "README.md", "Makefile", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("fixtures", "reference_backend", "reference_kernels", "suites", "tests", "tools", "tqconf"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        output(*git, *command, cwd=folder)
    return folder
