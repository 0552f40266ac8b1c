"""Install the working tree as users do, into an environment of its own."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import ROOT

UV = Path(sys.executable).with_name("uv")


def output(*command, cwd=None, stdin="", **variables):
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=os.environ | variables, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commands_under(page, heading):
    """Return the lines of the first shell block that follows a heading."""
    section = (ROOT / page).read_text().partition(f"{heading}\n")[2]
    return re.search(r"(?s)```sh\n(.*?)```", section)[1].splitlines()


def files_in(folder):
    """Return what identifies each file's content, without reading gigabytes."""
    stats = {path: path.lstat() for path in folder.rglob("*") if "__pycache__" not in path.parts and not path.is_dir()}
    return {(path, stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def write_empty_wheel(folder, name, version, requires=()):
    """Write the wheel of a package that is one empty module."""
    about = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name.rpartition('_')[2]}.py": "",
        f"{about}/METADATA": "\n".join([*fields, *(f"Requires-Dist: {each}" for each in requires)]),
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{about}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{about}/RECORD"])
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def environment_over(python, folder):
    """Make an environment that links to another's packages, except this project."""
    output(sys.executable, "-m", "venv", folder)
    (theirs,), (ours,) = (root.glob("lib/*/site-packages") for root in (Path(python).parents[1], folder))
    output(folder / "bin" / "pip", "uninstall", "--yes", "setuptools")  # vLLM pins its own
    for entry in theirs.iterdir():
        dropped = any(name in entry.name for name in ("turboquant", "tqconf", "_virtualenv"))
        if not dropped and not (ours / entry.name).exists():
            (ours / entry.name).symlink_to(entry)
    return folder / "bin"


def clone(folder):
    """Make a repository of the working tree as it is now."""
    folder.mkdir(exist_ok=True)
    for name in ("pyproject.toml", "README.md", "Makefile", "action.yml", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    code = ("fixtures", "reference_backend", "reference_kernels", "suites", "tqconf")
    for name in (*code, "examples", "tests", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        output(*git, *command, cwd=folder)
    return folder
