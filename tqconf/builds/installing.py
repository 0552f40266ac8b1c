"""vLLM builds to test side by side: each in a cached environment of its own, and optionally with a patch."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tqconf.machine.gpus import visible_gpus
from tqconf.outcomes.errors import HarnessError
from tqconf.paths import CACHE, PACKAGE, ROOT
from tqconf.text.bad_input import BadInput
from tqconf.text.output import redacted

SUITE_PACKAGES = [PACKAGE, PACKAGE.with_name("reference_kernels"), PACKAGE.with_name("reference_backend")]
NIGHTLY_INDEX = "https://wheels.vllm.ai"
SHORT_HASH = 10
LARGEST_COPY = 2**21  # bytes; vLLM's largest Python file has a fifth of that
TOOLS = re.findall(r'"(.+)",  # vLLM may lack it', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def state_of(*paths: Path) -> str:
    """Return a digest that changes when a file at or under these paths does."""
    files = sorted(file for path in paths for file in [path, *path.rglob("*")] if "__pycache__" not in file.parts)
    return digest([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()])


def output_of(*command: object, cwd: Path | None = None, stdin: str = "", **variables: str) -> str:
    """Run a program, and return what it prints. If it fails, the end of its complaint is the error."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | variables,
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
    )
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
    if not (origin := output_of(python, "-c", program).strip()):
        raise HarnessError(f"{package} is not installed for {python}")
    return Path(origin).parent


def copy_file(source: str | Path, target: str | Path) -> None:
    """Copy a file, or link it if it is as large as a compiled library."""
    if os.path.getsize(source) > LARGEST_COPY:
        os.symlink(source, target)
    else:
        shutil.copy2(source, target)


def copy_package(package: Path, folder: Path) -> Path:
    """Copy a package into `folder`, so that a patch or a plugin can rewrite it."""
    return Path(shutil.copytree(package, folder / package.name, copy_function=copy_file))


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
    distributions, *packages = output_of(python, "-c", program).splitlines()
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
    if not output_of(*apply, "--numstat", cwd=folder, **outside_any_repository).strip():
        raise HarnessError(f"the patch changes nothing under {package.name}/")
    output_of(*apply, cwd=folder, **outside_any_repository)


def _nightly_options(nightly: str, python: Path) -> list[str]:
    """Return the options of `uv pip install` for the wheel that vLLM built of a commit.

    Where that commit has no wheel, uv would take the latest release from the next index. So it is first asked where it
    finds vLLM, which downloads no dependency.
    """
    index = f"{os.environ.get('TQCONF_NIGHTLY_INDEX', NIGHTLY_INDEX).rstrip('/')}/{nightly}"
    indexes = ["--extra-index-url", index, "--index-strategy=first-index"]
    resolve = [_uv(), "pip", "compile", "-", "--python", python, "--no-deps", "--no-build", "--prerelease=allow"]
    resolved = output_of(*resolve, *indexes, "--no-header", "--emit-index-annotation", stdin="vllm")
    if nightly not in resolved:
        raise HarnessError(f"{index} has no wheel for this machine; vLLM builds them for the commits of main")
    # Without a GPU, `auto` would choose a torch that comes without Triton.
    torch = ["--torch-backend=auto"] if visible_gpus() and "UV_TORCH_BACKEND" not in os.environ else []
    return [resolved.split()[0], *indexes, *torch]


def _installed_names(python: Path) -> set[str]:
    program = "import importlib.metadata as metadata; print(*(each.name for each in metadata.distributions()))"
    return set(output_of(python, "-I", "-c", program).split())


def _add_tools(python: Path) -> None:
    """Install what the suite needs and the build lacks. No package of the build is replaced, or hidden by another."""
    kept = _installed_names(python) - {"pytest", "pluggy"}  # they may be too old for us, and no server imports them
    excludes = python.parents[1] / "kept.txt"
    excludes.write_text("\n".join(sorted(kept)))
    output_of(_uv(), "pip", "install", "--python", python, "--excludes", excludes, "-r", "-", stdin="\n".join(TOOLS))


@dataclass(frozen=True)
class Build:
    """With nothing but a name, it is the vLLM beside the suite."""

    name: str
    requirement: str | None = None  # what to install
    venv: Path | None = None  # or an environment that has vLLM, and is never changed
    nightly: str | None = None  # or a commit that vLLM has a wheel of, as COMMIT or COMMIT/VARIANT

    @classmethod
    def parse(cls, text: str) -> "Build":
        path = Path(os.path.expanduser(text)).absolute()
        if os.path.exists(path / "bin" / "python"):
            return cls(path.name if path.name not in ("venv", ".venv") else path.parent.name, venv=path)
        if path.suffix == ".whl" and os.path.isfile(path):
            return cls(path.stem, str(path))
        if re.fullmatch(r"v?\d+\.\d[\w.+]*", text) and path.suffix != ".whl":
            return cls(text.removeprefix("v"), f"vllm=={text.removeprefix('v')}")
        if found := re.fullmatch(r"([\da-f]{7,40})(?:/(\w[\w.]*))?", text.lower()):
            commit, variant = found.groups()
            if len(commit) < 40:
                raise BadInput(f"a nightly is named by all 40 digits of its commit: git rev-parse {commit}")
            return cls(commit[:SHORT_HASH] + (f"-{variant}" if variant else ""), nightly=found[0])
        raise BadInput(f"{text} is no version, wheel or virtual environment, and no commit of a nightly")

    def prepare_python(self) -> str:
        """Return the Python of the build's environment, which is built the first time."""
        if not (self.requirement or self.venv or self.nightly):
            return sys.executable
        wheel = state_of(Path(self.requirement)) if self.requirement and self.requirement.endswith(".whl") else None
        base = self.venv / "bin" / "python" if self.venv else Path(sys.executable)
        present = sorted(_installed_names(base)) if self.venv else None
        key = digest(self.requirement or self.nightly, self.venv, present, wheel, TOOLS)
        folder = CACHE / "environments" / f"{self.name}-{key}"
        python = folder / "bin" / "python"
        if not (folder / "ready").exists() or not python.exists():
            print(f"tqconf: building {folder}", file=sys.stderr)
            output_of(_uv(), "venv", "--allow-existing", "--python", base, folder)
            if self.venv:  # its packages show through
                theirs = output_of(base, "-c", "import site; print(site.getsitepackages())").strip()
                link = next(folder.glob("lib/*/site-packages")) / "build.pth"
                link.write_text(f"import site; list(map(site.addsitedir, {theirs}))\n")
            else:  # on its own, so that it gets the packages that its users get
                vllm = _nightly_options(self.nightly, python) if self.nightly else [self.requirement]
                output_of(_uv(), "pip", "install", "--python", python, *vllm)
            _add_tools(python)
            (folder / "ready").touch()
        return str(python)


def parse_builds(texts: list[str]) -> list[Build]:
    builds = list(dict.fromkeys(map(Build.parse, texts)))
    if len({build.name for build in builds}) < len(builds):
        raise BadInput("two builds have the same name, so their reports would overwrite each other")
    return builds
