"""Cgroups, as files in the kernel's formats."""

from types import SimpleNamespace

import psutil
import pytest

from tqconf.machine import host_memory
from tqconf.machine.gpus import GIB

V1_UNLIMITED = 9223372036854771712


def version_1(limit, usage=6 * GIB):
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": f"cache 1\ninactive_file 1\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}",
        "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3",
    }


def version_2(limit, usage=6 * GIB):
    return {
        "memory.max": limit,
        "memory.current": usage,
        "memory.stat": f"anon {4 * GIB}\nfile {2 * GIB}\ninactive_file {GIB}\nactive_file {GIB}",
        "memory.events": "low 0\nhigh 0\nmax 9\noom 4\noom_kill 3",
    }


@pytest.mark.parametrize(
    ("membership", "folders", "gib", "kills"),
    [
        ("0::/", {".": version_2(32 * GIB)}, 28, 3),
        ("0::/pod/box", {"pod": version_2(32 * GIB), "pod/box": version_2("max")}, 28, 3),
        ("0::/user", {"user": version_2("max")}, 100, 3),
        ("0::/user", {"user": version_2(256 * GIB)}, 100, 3),
        ("0::/", {".": version_2(2 * GIB)}, 0, 3),
        ("4:memory:/job\n1:cpu:/\n0::/", {"memory/job": version_1(32 * GIB), "memory": version_1(V1_UNLIMITED)}, 28, 3),
        ("4:cpu,memory:/docker/1f2e", {"memory": version_1(32 * GIB)}, 28, 3),
        ("4:memory:/", {"memory": {"memory.limit_in_bytes": 32 * GIB, "memory.usage_in_bytes": GIB}}, 31, 0),
        ("0::/", {}, 100, 0),
    ],
    ids=["container", "pod", "no-limit", "above-host", "full", "v1", "v1-container", "sandbox", "not-mounted"],
)
def test_available_memory_is_the_least_of_the_hosts_and_each_cgroups(
    tmp_path, monkeypatch, membership, folders, gib, kills
):
    (tmp_path / "membership").write_text(f"{membership}\n")
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "MOUNTED", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))

    assert (host_memory.available_bytes(), host_memory.oom_kills()) == (gib * GIB, kills)
