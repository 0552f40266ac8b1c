"""Install the suite beside the build under test, and leave every installed package as it is.

    python tools/install.py [OPTIONS OF pip install]     in a checkout
    python wheels/install.py [OPTIONS OF pip install]    offline, in the folder that `make wheels` filled

A plain `pip install` also enforces the pins of the packages that it finds. Images override those on purpose, as vLLM's
does with torch's pin of NCCL. So pip is shown each installed package without its requirements, and held to its version.
It then adds what is missing, or names a conflict and does nothing.

This file runs before anything is installed, so it uses only the standard library.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

SUITE = "turboquant_conformance"
STANDARD_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?")


def installed_versions() -> dict[str, str]:
    """Return the version of each package but the suite. Of two with one name, the one that gets imported counts."""
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        if name := distribution.metadata["Name"]:
            versions.setdefault(re.sub(r"[-_.]+", "_", name).lower(), distribution.version)
    versions.pop(SUITE, None)
    if find_spec("triton"):  # torch's nightlies call it pytorch-triton, whose files pip would overwrite
        versions.setdefault("triton", "0")
    return versions


def describe_installed(folder: Path) -> Path:
    """Fill `folder` with each package's metadata, less its requirements. Return a file that pins their versions."""
    pins = []
    for name, version in installed_versions().items():
        info = folder / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        operator = "==" if STANDARD_VERSION.fullmatch(version) else "==="  # Ubuntu has versions such as 1.1build1
        pins.append(f"{name}{operator}{version}\n")
    constraints = folder / "installed.txt"
    constraints.write_text("".join(pins))
    return constraints


def source() -> list[str]:
    """Return pip's arguments for the wheels beside this file, or else for the checkout around it."""
    here = Path(__file__).resolve().parent
    if wheel := next(here.glob(f"{SUITE}-*.whl"), None):
        return ["--no-index", f"--find-links={here}", str(wheel)]
    return [str(here.parent)]


def spare_pip() -> str | None:
    """Return Python's own wheel of pip if pip is not installed, as in an environment that uv made."""
    if find_spec("pip"):
        return None
    wheel = next(Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl"), None)
    return str(wheel or sys.exit(f"ERROR: {sys.executable} has no pip. Add it, as with: uv pip install pip"))


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="tqconf-") as folder:
        constraints = describe_installed(Path(folder))
        search_path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH"), spare_pip()]))
        command = [sys.executable, "-m", "pip", "install", f"--constraint={constraints}", *source(), *sys.argv[1:]]
        return subprocess.call(command, env=os.environ | {"PYTHONPATH": search_path})


if __name__ == "__main__":
    sys.exit(main())
