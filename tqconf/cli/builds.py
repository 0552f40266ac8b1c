"""vLLM builds to test side by side: each in a cached environment of its own, and optionally with a patch."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tqconf.core.errors import BadInput, HarnessError
from tqconf.core.output import redacted
from tqconf.core.paths import CACHE, PACKAGE, ROOT

SUITE_PACKAGES = [PACKAGE, PACKAGE.with_name("reference_kernels"), PACKAGE.with_name("reference_backend")]
LARGEST_COPY = 2**21  # bytes; vLLM's largest Python file has a fifth of that
TOOLS = re.findall(r'"(.+)",  # vLLM lacks it', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def state_of(*paths: Path) -> str:
    """Return a digest that changes when a file at or under these paths does."""
    files = sorted(file for path in paths for file in [path, *path.rglob("*")] if "__pycache__" not in file.parts)
    return digest([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()])


def _output(*command: object, cwd: Path | None = None, **variables: str) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise HarnessError(" ".join(redacted(done.stderr).split())[-400:])
    return done.stdout


def _uv() -> str:
    if not (found := shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent)):
        raise HarnessError("environments are built with uv: pip install uv")
    return found


def locate(python: str, package: str) -> Path:
    """Return the folder from which that Python imports a package."""
    program = f"import sys, importlib.util as u; del sys.path[0]; s = u.find_spec({package!r}); s and print(s.origin)"
    if not (origin := _output(python, "-c", program).strip()):
        raise HarnessError(f"{package} is not installed for {python}")
    return Path(origin).parent


def copy_package(package: Path, folder: Path) -> Path:
    """Copy a package into `folder`, so that a patch or a plugin can rewrite it. Compiled libraries are only linked."""

    def copy(source: str, target: str) -> None:
        if os.path.getsize(source) > LARGEST_COPY:
            os.symlink(source, target)
        else:
            shutil.copy2(source, target)

    return Path(shutil.copytree(package, folder / package.name, copy_function=copy))


def state_of_environment(python: str) -> str:
    """Return a digest that changes with any installed distribution, and with any file of vLLM or of its plugins."""
    program = """
import importlib.metadata as metadata, importlib.util, sys
del sys.path[0]
installed = [each for each in metadata.distributions() if each.name]
print(sorted((each.name, each.version, each.read_text("RECORD") or "") for each in installed))
plugins = [point for each in installed for point in each.entry_points if point.group.startswith("vllm.")]
for name in sorted({"vllm", *(point.module.partition(".")[0] for point in plugins)}):
    spec = importlib.util.find_spec(name)
    print(*(spec.submodule_search_locations or [spec.origin]) if spec else [], sep="\\n")
"""
    distributions, *packages = _output(python, "-c", program).splitlines()
    return digest(distributions, state_of(*map(Path, filter(None, packages))))


def link_suite(folder: Path) -> None:
    """Make this very suite importable from `folder`, and nothing else of its environment."""
    for package in SUITE_PACKAGES:
        (folder / package.name).symlink_to(package)


def apply_patch(diff: str, package: Path) -> None:
    """Apply the diff to a copy of a package. Changes outside it, such as to tests, are passed over."""
    folder = package.parent
    (folder / "change.diff").write_text(diff, encoding="utf-8")
    apply = ["git", "apply", f"--include={package.name}/*", "change.diff"]
    outside_any_repository = {"GIT_CEILING_DIRECTORIES": str(folder.parent)}
    if not _output(*apply, "--numstat", cwd=folder, **outside_any_repository).strip():
        raise HarnessError(f"the patch changes nothing under {package.name}/")
    _output(*apply, cwd=folder, **outside_any_repository)


@dataclass(frozen=True)
class Build:
    name: str
    requirement: str | None = None  # what to install
    venv: Path | None = None  # or an environment that has vLLM, and is never changed

    @classmethod
    def parse(cls, text: str) -> "Build":
        path = Path(text).expanduser().absolute()
        if (path / "bin" / "python").exists():
            return cls(path.name if path.name not in ("venv", ".venv") else path.parent.name, venv=path)
        if path.suffix == ".whl" and path.is_file():
            return cls(path.stem, str(path))
        if re.fullmatch(r"v?\d+\.\d[\w.+]*", text) and path.suffix != ".whl":
            return cls(text.removeprefix("v"), f"vllm=={text.removeprefix('v')}")
        raise BadInput(f"{text} is no version, wheel or virtual environment")

    def prepare_python(self) -> str:
        """Return the Python of the build's environment, which is built the first time."""
        wheel = state_of(Path(self.requirement)) if self.requirement and self.requirement.endswith(".whl") else None
        folder = CACHE / "environments" / f"{self.name}-{digest(self.requirement, self.venv, wheel, TOOLS)}"
        python = folder / "bin" / "python"
        if not (folder / "ready").exists() or not python.exists():
            print(f"tqconf: building {folder}", file=sys.stderr)
            base = self.venv / "bin" / "python" if self.venv else sys.executable
            _output(_uv(), "venv", "--allow-existing", "--python", base, folder)
            _output(_uv(), "pip", "install", "--python", python, *TOOLS, *filter(None, [self.requirement]))
            if self.venv:  # its packages show through
                theirs = _output(base, "-c", "import site; print(site.getsitepackages())").strip()
                link = next(folder.glob("lib/*/site-packages")) / "build.pth"
                link.write_text(f"import site; list(map(site.addsitedir, {theirs}))\n")
            (folder / "ready").touch()
        return str(python)
