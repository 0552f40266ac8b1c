"""Subjects are driven in subprocesses, since a process has one subject, device and Triton mode."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tqconf.recipes.recipe_files import read_launch, recipe_to_start

ROOT = Path(__file__).parents[1]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def vllm_python(version):
    """The Python of the environment that `make` builds for this release."""
    environment = ROOT / ".venvs" / f"vllm-{version}"
    if not (environment / "ready").exists():
        unavailable(f"vLLM {version} is not installed: `make {environment.relative_to(ROOT)}/ready` says why")
    return str(environment / "bin" / "python")


def load_recipe(name, *, on_canary=False, service=None, option="--service"):
    return recipe_to_start(read_launch(name, service, option=option), on_canary=on_canary)


def tqconf(*arguments, python=sys.executable, **options):
    return subprocess.run([python, "-m", "tqconf", *map(str, arguments)], capture_output=True, text=True, **options)


class Ran:
    """A finished `tqconf run`, or whichever command is given, started in `folder`."""

    def __init__(self, folder, *arguments, command=(sys.executable, "-m", "tqconf", "run"), **environment):
        self.folder = folder / "report"
        own_history = f"--override-ini=cache_dir={folder / '.pytest_cache'}"  # since earlier failures run first
        done = subprocess.run(
            [*map(str, command), f"--tq-report={self.folder}", own_history, *arguments],
            cwd=environment.pop("cwd", folder),
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
            capture_output=True,
            text=True,
        )
        self.status, self.output = done.returncode, done.stdout + done.stderr

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def markdown(self):
        return (self.folder / "report.md").read_text()


def faults(report):
    return {result["fault"] for result in report["results"]} - {None}


def outcomes(report, requirement=None):
    return {result["outcome"] for result in report["results"] if requirement in (None, result["requirement"])}
