"""The machine's GPUs, as the driver's own tool lists them. Asking it makes no CUDA context."""

import csv
import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tqconf.outcomes import HarnessError

GIB = 2**30
_FIELDS = "index,uuid,name,compute_cap,driver_version,memory.total,memory.free"


@dataclass(frozen=True)
class Card:
    index: int  # as nvidia-smi counts
    uuid: str
    name: str
    arch: int  # 120 for sm_120
    driver: str
    total_bytes: int
    free_bytes: int
    unified: bool  # it shares the host's memory, as GB10 does

    def environment(self) -> dict[str, str]:
        """What makes this the only card that a process sees."""
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(self.index)}

    @contextmanager
    def turn(self, *, alone: bool) -> Iterator[None]:
        """One lock for each card, across all runs on this machine. Timing needs the card alone."""
        path = Path(tempfile.gettempdir(), f"tqconf-{self.uuid}.lock")
        lock = os.open(
            path, os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT, 0o666
        )  # it may be another user's
        try:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield
        finally:
            os.close(lock)

    def free_now(self) -> int:
        return next((card.free_bytes for card in all_cards() if card.uuid == self.uuid), 0)

    def require_free(self, needed: int) -> None:
        if (free := self.free_now()) < needed:
            raise HarnessError(f"{self.name} has {free / GIB:.1f} GiB free and this needs {needed / GIB:.1f} GiB")


def _parse(row: list[str]) -> Card:
    index, uuid, name, capability, driver, total, free = row
    unified = not total.isdigit()
    if unified:
        import psutil

        host = psutil.virtual_memory()
        total_bytes, free_bytes = host.total, host.available
    else:
        total_bytes, free_bytes = int(total) * 2**20, int(free) * 2**20
    return Card(int(index), uuid, name, int(capability.replace(".", "")), driver, total_bytes, free_bytes, unified)


def _ask(query: str) -> list[list[str]]:
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for row in csv.reader(listing.splitlines(), skipinitialspace=True) if row[:1] and row[0].isdigit()]


def all_cards() -> list[Card]:
    rows = _ask(f"--query-gpu={_FIELDS}")
    try:
        return list(map(_parse, rows))
    except ValueError as error:
        raise HarnessError(f"cannot read nvidia-smi's answer: {rows}") from error


def memory_by_process() -> dict[int, int]:
    return {
        int(row[0]): int(row[-1]) * 2**20 for row in _ask("--query-compute-apps=pid,used_memory") if row[-1].isdigit()
    }


def visible_cards() -> list[Card]:
    """The cards that `cuda:0`, `cuda:1`, ... stand for, under CUDA_VISIBLE_DEVICES."""
    cards, visible = all_cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return cards
    names = [name.strip() for name in visible.split(",")]
    return [
        card
        for name in names
        for card in cards
        if name == str(card.index) or (name.startswith("GPU-") and card.uuid.startswith(name))
    ]
