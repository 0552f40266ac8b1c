"""Read the commits of a checkout of vLLM. Its working tree, its index and its HEAD are never touched."""

import os
from dataclasses import dataclass
from pathlib import Path

from tqconf.builds.installing import SHORT_HASH, copy_file, output_of
from tqconf.outcomes.errors import HarnessError
from tqconf.text.bad_input import BadInput

# What the compiled libraries are built from, and against.
COMPILED_SOURCES = ("csrc", "rust", "cmake", "CMakeLists.txt", "setup.py", "requirements/cuda.txt")


@dataclass(frozen=True)
class Commit:
    repository: Path  # the .git folder
    hash: str
    parents: tuple[str, ...]
    subject: str
    changes_compiled_code: bool  # against its first parent

    @property
    def name(self) -> str:
        return self.hash[:SHORT_HASH]

    def write_package(self, built: Path, folder: Path) -> Path:
        """Write this commit's `vllm` into `folder`, and add what only a build makes from the package `built`."""

        def git(*words: str, stdin: str = "") -> str:
            places = [f"--git-dir={self.repository}", f"--work-tree={folder}", "-c", "core.splitIndex=false"]
            return output_of("git", *places, *words, cwd=folder, stdin=stdin, GIT_INDEX_FILE=str(folder / "index"))

        git("read-tree", self.hash)
        git("checkout-index", "-z", "--stdin", stdin=git("ls-files", "-z", "vllm", ".gitignore"))
        package = folder / "vllm"
        if not (package / "__init__.py").is_file():  # Python would then import the installed one
            raise HarnessError("this commit has no vllm/__init__.py")
        for source in built.rglob("*"):
            target = package / source.relative_to(built)
            if source.is_file() and "__pycache__" not in target.parts and not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                copy_file(source, target)
        # Git ignores the modules that a build generates or vendors. Any other that the commit lacks is not of it.
        for name in git("ls-files", "-z", "--others", "--exclude-per-directory=.gitignore", "vllm").split("\0"):
            if name.endswith(".py"):
                (folder / name).unlink()
        return package


@dataclass(frozen=True)
class Checkout:
    repository: Path  # the .git folder

    @classmethod
    def open(cls, path: str) -> "Checkout":
        try:
            return cls(Path(output_of("git", "-C", os.path.expanduser(path), "rev-parse", "--absolute-git-dir")[:-1]))
        except HarnessError as error:
            raise BadInput(f"{path} is no git checkout: {error}") from None

    def _git(self, *words: str) -> str:
        return output_of("git", f"--git-dir={self.repository}", *words, cwd=self.repository).strip()

    def resolve(self, revision: str) -> str:
        """Return the hash of a commit that has vLLM, given any of git's names for it."""
        try:
            found = self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except HarnessError:
            raise BadInput(f"the checkout has no commit {revision}; git fetch --tags may bring it") from None
        if not self._git("ls-tree", found, "vllm/__init__.py"):
            raise BadInput(f"{revision} is no commit of vLLM: it has no vllm/__init__.py")
        return found

    def between(self, good: str, bad: str) -> list[Commit]:
        """Return a line of first parents, oldest first, that ends with the later of two commits.

        It starts with the earlier one. If that is on another branch, as a release's tag is, it starts where they part.
        """
        old, new = self.resolve(good), self.resolve(bad)
        if old == new:
            raise BadInput(f"{good} and {bad} are the same commit")
        if not self._git("rev-list", "-1", f"{old}..{new}"):
            old, new = new, old
        line = ["--first-parent", f"{old}..{new}"]
        compiled = set(self._git("rev-list", *line, "--", *COMPILED_SOURCES).split())

        def read(*selection: str) -> list[Commit]:
            rows = self._git("rev-list", "--no-commit-header", "--format=%H%x00%P%x00%s", *selection).split("\n")
            fields = [row.split("\0") for row in reversed(rows)]
            return [
                Commit(self.repository, name, tuple(parents.split()), subject, name in compiled)
                for name, parents, subject in fields
            ]

        commits = read(*line)
        if not commits[0].parents:
            raise BadInput(f"{good} and {bad} have no history in common; in a shallow clone, git fetch --unshallow")
        return [*read("-1", commits[0].parents[0]), *commits]
