"""A cached canary is ours, so its damage must never look like a fault of the build."""

import os
import resource
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support import tqconf
from tqconf.canaries import CANARIES, files
from tqconf.canaries.files import GGUF, WEIGHTS, cached_canary
from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.outcomes.errors import HarnessError

DENSE = CANARIES["dense"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CACHE", tmp_path)


def zero_the_tail(path):
    """As a power cut does, which leaves the size and the time of the file."""
    before = path.stat()
    os.truncate(path, before.st_size // 2)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_one_byte(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\x55")


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.MonkeyPatch.context() as patch:  # Python would keep bytecode that the limit has cut short
            patch.setattr("sys.dont_write_bytecode", True)
            patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
            patch.setitem(USER_ENVIRONMENT, "PYTHONDONTWRITEBYTECODE", "1")
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (GGUF, zero_the_tail),
        (WEIGHTS, change_one_byte),
        ("config.json", lambda path: os.truncate(path, 10)),
        ("tokenizer.json", os.unlink),
    ],
    ids=["zeroed", "changed", "cut", "missing"],
)
def test_damaged_file_is_written_again(name, damage):
    path = cached_canary(DENSE, gguf=True) / name
    whole = path.read_bytes()
    damage(path)

    assert cached_canary(DENSE, gguf=True) == path.parent
    is_whole = path.read_bytes() == whole
    assert is_whole


def test_of_several_that_find_the_damage_only_one_writes(monkeypatch):
    zero_the_tail(cached_canary(DENSE) / WEIGHTS)
    write, written = files.write_canary, []
    monkeypatch.setattr(files, "write_canary", lambda *given, gguf: written.append(1) or write(*given, gguf=gguf))

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(cached_canary, [DENSE] * 3))) == 1

    assert len(written) == 1


def test_holes_are_not_read_and_filling_them_is_no_damage(tmp_path, monkeypatch):
    from tqconf.canaries.checksums import is_intact, write_checksums

    with (tmp_path / WEIGHTS).open("wb") as file:
        file.seek(2**24)
        file.write(b"data")
        file.truncate(2**25)
    write_checksums(tmp_path)
    pread, reads = os.pread, []
    monkeypatch.setattr(os, "pread", lambda *given: reads.append(given[1]) or pread(*given))

    assert is_intact(tmp_path)
    assert sum(reads) <= 2**22
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes())
    assert is_intact(tmp_path)


def test_canary_that_cannot_be_written_to_its_end_is_an_error_and_is_not_kept(tmp_path):
    folder = cached_canary(DENSE, gguf=True)
    largest = max(path.stat().st_size for path in folder.iterdir())
    os.unlink(folder / GGUF)

    for size in (6000, largest - 40):
        with files_of_at_most(size), pytest.raises(HarnessError, match="cannot write the canary"):
            cached_canary(DENSE, gguf=True)

    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


def test_cached_canary_can_be_read_in_a_container_whatever_the_umask():
    umask = os.umask(0o077)
    try:
        assert modes(cached_canary(DENSE)) == {0o755, 0o644}
    finally:
        os.umask(umask)


def test_command_follows_the_umask(tmp_path):
    assert tqconf("canary", tmp_path / "mine", umask=0o027).returncode == 0
    assert modes(tmp_path / "mine") == {0o750, 0o640}


def test_command_leaves_no_half_of_a_canary(tmp_path):
    with files_of_at_most(2**20):
        done = tqconf("canary", tmp_path, stdin=subprocess.DEVNULL)

    assert (done.returncode, done.stderr) == (3, f"ERROR: cannot write the canary to {tmp_path}: File too large\n")
    assert not (tmp_path / WEIGHTS).exists()
