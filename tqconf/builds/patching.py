"""Turn patches into a unified diff against a vLLM package, which is only read."""

import difflib
import io
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqconf.spec.patches import Edit, StaleEdit, VllmPatch

WIDTH = 100


def _source(package: Path, file: str) -> str:
    try:
        return (package / file).read_bytes().decode()
    except (FileNotFoundError, UnicodeDecodeError):
        raise StaleEdit(f"{file} is missing, or is not UTF-8") from None


def edited_files(package: Path, edits: Iterable[Edit]) -> dict[str, str]:
    """Return the new text of each file that the edits change."""
    texts: dict[str, str] = {}
    for edit in edits:
        texts[edit.file] = edit.apply(texts[edit.file] if edit.file in texts else _source(package, edit.file))
    return texts


def _is_applied(package: Path, patch: VllmPatch) -> bool:
    present = [edit.new in _source(package, edit.file) for edit in patch.edits]
    if any(present) and not all(present):
        raise StaleEdit("the build has a part of it already")
    return all(present)


def _file_diff(name: str, old: str, new: str) -> str:
    old_lines, new_lines = (io.StringIO(text).readlines() for text in (old, new))
    lines = difflib.unified_diff(old_lines, new_lines, f"a/{name}", f"b/{name}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _message(patch: VllmPatch) -> str:
    paragraphs = [patch.title, *patch.paragraphs, f"Mends: {', '.join(patch.mends)}"]
    return "".join(f"{textwrap.fill(paragraph, WIDTH, break_on_hyphens=False)}\n\n" for paragraph in paragraphs)


@dataclass
class Fitting:
    """How some patches fit one build."""

    package: Path
    needed: list[VllmPatch] = field(default_factory=list)
    applied: list[VllmPatch] = field(default_factory=list)
    misfits: dict[VllmPatch, str] = field(default_factory=dict)  # each with the reason

    def diff(self) -> str:
        """Return the needed patches as one diff.

        It has no `diff --git` lines: with them, `git apply` skips a site-packages folder that lies in a repository.
        """
        texts = edited_files(self.package, (edit for patch in self.needed for edit in patch.edits))
        return "".join(
            _file_diff(f"{self.package.name}/{file}", _source(self.package, file), text)
            for file, text in sorted(texts.items())
        )

    def message(self) -> str:
        """Return the text that goes above the diff, where `patch` and `git apply` pass over it."""
        return "".join(map(_message, self.needed))


def fit(package: Path, wanted: Sequence[VllmPatch]) -> Fitting:
    """Sort patches by whether the build needs them, has them, or cannot take all of their edits."""
    fitting = Fitting(package)
    for patch in wanted:
        try:
            if _is_applied(package, patch):
                fitting.applied.append(patch)
            else:
                edited_files(package, patch.edits)
                fitting.needed.append(patch)
        except StaleEdit as reason:
            fitting.misfits[patch] = str(reason)
    return fitting
