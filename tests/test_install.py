"""Installed as users install it, and run away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, Ran, faults, vllm_python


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


def test_offline_from_wheels_beside_vllm(clone, tmp_path):
    programs = environment_over(
        vllm_python("0.35.0"), tmp_path / "env", hidden=("pytest", "xdist", "hypothesis", "tomlkit")
    )
    output("make", "wheels", f"PYTHON={sys.executable}", cwd=clone)
    before = set(output(programs / "pip", "freeze", "--all").splitlines())

    output(programs / "pip", "install", "--no-index", "--find-links", clone / "wheels", "turboquant-conformance")

    assert before < set(output(programs / "pip", "freeze", "--all").splitlines())
    (wheel,) = (clone / "wheels").glob("turboquant*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert tops == {"reference_backend", "reference_kernels", "tqconf"}
    assert "--tq-subject" not in output(programs / "python", "-m", "pytest", "--help", cwd=tmp_path)
    arguments = "-m", "sm120", "--tq-device", "cpu", "-k", "replayed_verify and ngram"
    ran = Ran(tmp_path, *arguments, command=[programs / "tqconf", "run"])
    assert (ran.status, faults(ran.report)) == (1, {"verify-graph-drops-context"}), ran.output
