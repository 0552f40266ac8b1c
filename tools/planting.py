"""Run the suite on a changed copy of the reference or of an installed vLLM. The original is never written to."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
class Build:
    """A subject as this Python finds it, with edits."""

    subject: str
    edits: Sequence[Edit] = ()
    python: str = sys.executable

    def package(self) -> Path:
        locate = f"import importlib.util as u; print(u.find_spec({PACKAGES[self.subject]!r}).origin)"
        return Path(subprocess.check_output([self.python, "-c", locate], text=True).strip()).parent

    def write(self, folder: Path) -> None:
        """Links to the package's files, except the edited ones. Put `folder` first on Python's path."""
        package = self.package()
        copy = shutil.copytree(package, folder / package.name, copy_function=os.symlink)
        for edit in self.edits:
            text = edit.applied_to(copy)
            (copy / edit.file).unlink()
            (copy / edit.file).write_text(text, encoding="utf-8")

    def run(self, *arguments: str) -> dict[str, Any]:
        """The report of `tqconf run` with these arguments."""
        with tempfile.TemporaryDirectory(prefix="tqconf-build-") as name:
            folder = Path(name)
            if self.edits:
                self.write(folder)
            options = [f"--tq-subject={self.subject}", "--tq-report=.", "-p", "no:cacheprovider", *arguments]
            search_path = os.pathsep.join([name, *(os.path.abspath(entry) for entry in _inherited_path())])
            done = subprocess.run(
                [self.python, "-m", "tqconf", "run", *options],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": search_path},
                capture_output=True,
                text=True,
            )
            if not (folder / "report.json").exists():
                raise RuntimeError(f"tqconf run wrote no report:\n{done.stdout}{done.stderr}")
            report: dict[str, Any] = json.loads((folder / "report.json").read_text(encoding="utf-8"))
            return report


def _inherited_path() -> list[str]:
    """This checkout comes before any installed copy of the suite."""
    return [str(Path(__file__).parents[1]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
