"""The host's memory, as far as the cgroups of this process allow it. A container sees all of it, but may use less."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNTED = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class _CgroupVersion:
    """What one version of cgroups calls its files and figures."""

    folder: str
    limit: str
    usage: str
    file_pages: tuple[str, str]  # in memory.stat; they count as usage, but are dropped when memory is needed
    events: str


_V1 = _CgroupVersion(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "memory.oom_control",
)
_V2 = _CgroupVersion("", "memory.max", "memory.current", ("active_file", "inactive_file"), "memory.events")


def _cgroups() -> Iterator[tuple[Path, _CgroupVersion]]:
    """Yield this process's cgroup, and then those around it. A container may have its own mounted as the root."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            version = _V1 if controllers else _V2
            own = Path(path.lstrip("/"))
            folders = (MOUNTED / version.folder / level for level in (own, *own.parents))
            yield from ((folder, version) for folder in folders if (folder / version.limit).exists())


def _figures(file: Path) -> dict[str, int]:
    """Read lines of a name and a number. A sandbox's kernel may lack the file."""
    lines = file.read_text().splitlines() if file.exists() else []
    return {name: int(number) for name, number in map(str.split, lines)}


def available_bytes() -> int:
    """Return how much more memory this process and its children can take."""
    available = psutil.virtual_memory().available
    for folder, version in _cgroups():
        with suppress(OSError, ValueError):  # the limit is "max" where there is none
            limit, usage = (int((folder / name).read_text()) for name in (version.limit, version.usage))
            stat = _figures(folder / "memory.stat")
            available = min(available, limit - usage + sum(stat.get(name, 0) for name in version.file_pages))
    return max(available, 0)


def oom_kills() -> int:
    """Return how many processes of this one's cgroup the kernel has killed for lack of memory."""
    return next((_figures(folder / version.events).get("oom_kill", 0) for folder, version in _cgroups()), 0)
