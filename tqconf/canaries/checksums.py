"""Notice that a folder's files are no longer as they were written, without reading the holes of a sparse one."""

import errno
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

CHECKSUMS = "checksums.json"
BLOCK_BYTES = 2**16
_ZEROS = bytes(BLOCK_BYTES)


def _next_block(descriptor: int, offset: int) -> int | None:
    """Return the start of the first block, from this offset on, that is not wholly within a hole."""
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA) // BLOCK_BYTES * BLOCK_BYTES
    except OSError as error:
        return None if error.errno == errno.ENXIO else offset  # not every file system tells where its holes are


def _checksum(path: Path) -> str:
    """Return the size, and a CRC of each block that is not zero and of its place. Filling a hole changes neither."""
    crc = end = 0
    with path.open("rb") as file:
        descriptor = file.fileno()
        while (start := _next_block(descriptor, end)) is not None and (
            block := os.pread(descriptor, BLOCK_BYTES, start)
        ):
            if block != _ZEROS[: len(block)]:
                crc = zlib.crc32(block, zlib.crc32(str(start).encode(), crc))
            end = start + BLOCK_BYTES
    return f"{path.stat().st_size} bytes, CRC {crc:08x}"


def _checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != CHECKSUMS)
    return {str(path.relative_to(folder)): _checksum(path) for path in files}


def write_checksums(folder: Path) -> None:
    (folder / CHECKSUMS).write_text(json.dumps(_checksums(folder), indent=1))


def is_intact(folder: Path) -> bool:
    """Tell whether the folder has exactly the files that `write_checksums` saw, each with the same content."""
    with suppress(OSError, ValueError):
        return bool(json.loads((folder / CHECKSUMS).read_text()) == _checksums(folder))
    return False
