"""Run the suite on a changed copy of the reference or of an installed vLLM. The original is never written to."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from tqconf.builds.installing import copy_package, locate
from tqconf.builds.patching import edited_files
from tqconf.paths import ROOT
from tqconf.runner.runs import run_cases
from tqconf.spec.patches import Edit, patches

PACKAGES = {"reference": "reference_kernels", "vllm": "vllm"}


def edits_of(*names: str) -> tuple[Edit, ...]:
    """Return the edits of these patches of vLLM, or of all."""
    return tuple(edit for name in names or patches() for edit in patches()[name].edits)


@dataclass(frozen=True)
class EditedBuild:
    """A subject as this Python finds it, with edits."""

    subject: str
    edits: Sequence[Edit] = ()
    python: str = sys.executable

    def package(self) -> Path:
        return locate(self.python, PACKAGES[self.subject])

    def write(self, folder: Path) -> None:
        copy = copy_package(self.package(), folder)
        for file, text in edited_files(copy, self.edits).items():
            (copy / file).write_text(text, encoding="utf-8")

    def run(self, *arguments: str) -> dict[str, Any]:
        """Return the report of `tqconf run` with these arguments."""
        with tempfile.TemporaryDirectory(prefix="tqconf-build-") as name:
            folder = Path(name)
            if self.edits:
                self.write(folder)
            options = [f"--tq-subject={self.subject}", "-p", "no:cacheprovider", *arguments]
            return run_cases(options, folder, python=self.python, search_path=[folder, ROOT], output=DEVNULL).to_dict()
