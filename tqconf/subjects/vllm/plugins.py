"""What has been done to this vLLM: its plugins, the patches that they apply, and its edited files.

All of it is only for the report's reader. No verdict depends on it.
"""

import base64
import hashlib
import logging
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path

import vllm
from vllm import plugins

_APPLIED = re.compile(r"\[Genesis\] applied: (\S+)")


def load_plugins() -> dict[str, str]:
    """Load vLLM's plugins as its workers do, and return their names. Genesis names its patches only in its log."""
    logger = logging.getLogger("genesis")
    log = BufferingHandler(capacity=10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    try:
        plugins.load_general_plugins()
    finally:
        logger.removeHandler(log)
    applied = [found[1] for record in log.buffer if (found := _APPLIED.match(record.getMessage()))]
    names = ", ".join(sorted(plugins.load_plugins_by_group("vllm.general_plugins"))) or "none"
    return {"plugins": names} | ({"patches": ", ".join(applied)} if applied else {})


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
