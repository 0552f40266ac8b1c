"""Which vLLM is installed: its commit and its edited files. Both are only for the report's reader."""

import base64
import hashlib
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import vllm


def commit() -> str:
    """Return the commit of a checkout that is installed in place, marked if it has changes, or else the built one."""
    root = Path(vllm.__file__).parents[1]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
            return subprocess.check_output(describe, cwd=root, text=True, timeout=30).strip()
    built = getattr(sys.modules.get("vllm._version"), "commit_id", None) or vllm.__version__.partition("+")[2]
    return str(built or "unknown").removeprefix("g")


def _digest(path: Path, algorithm: str) -> str:
    content = path.read_bytes() if path.is_file() else b""
    return base64.urlsafe_b64encode(hashlib.new(algorithm, content).digest()).decode().rstrip("=")


def edited_files() -> str:
    """List the Python files that differ from what the installer recorded."""
    site = Path(vllm.__file__).parents[1]
    recorded = [
        (str(file), file.hash)
        for distribution in list(metadata.distributions(name="vllm"))[:1]
        for file in distribution.files or []
        if file.hash and file.suffix == ".py" and file.parts[0] == "vllm"
    ]
    edited = [name for name, digest in recorded if _digest(site / name, digest.mode) != digest.value]
    return ", ".join(edited) or ("none" if recorded else "unknown")
