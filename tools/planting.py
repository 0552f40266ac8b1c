"""Run the suite on a changed copy of the reference or of an installed vLLM. The original is never written to."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from tqconf.builds.installing import copy_package, locate
from tqconf.paths import ROOT
from tqconf.runner.runs import run_cases

PACKAGES = {"reference": "reference_kernels", "vllm": "vllm"}


class StaleEdit(Exception):
    """The subject no longer has the text that an edit replaces."""


@dataclass(frozen=True)
class Edit:
    file: str  # within the subject's package
    old: str
    new: str
    everywhere: bool = False  # otherwise `old` must occur once

    def applied_to(self, package: Path) -> str:
        path = package / self.file
        text = path.read_text(encoding="utf-8") if path.is_file() else ""
        found = text.count(self.old)
        if found == 0 or (found > 1 and not self.everywhere):
            raise StaleEdit(f"{path} has {self.old!r} {found} times")
        return text.replace(self.old, self.new)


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
        for edit in self.edits:
            (copy / edit.file).write_text(edit.applied_to(copy), encoding="utf-8")

    def run(self, *arguments: str) -> dict[str, Any]:
        """Return the report of `tqconf run` with these arguments."""
        with tempfile.TemporaryDirectory(prefix="tqconf-build-") as name:
            folder = Path(name)
            if self.edits:
                self.write(folder)
            options = [f"--tq-subject={self.subject}", "-p", "no:cacheprovider", *arguments]
            return run_cases(options, folder, python=self.python, search_path=[folder, ROOT], output=DEVNULL).to_dict()
