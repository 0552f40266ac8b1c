"""Which cases one process runs, and whether servers get processes of their own."""

import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import load_recipe
from tqconf.e2e.built_in import built_in_servers
from tqconf.machine import host_memory
from tqconf.machine.gpus import GIB, Gpu
from tqconf.plugin.ordering import fit_side_by_side, groups_of, other_processes
from tqconf.plugin.state import Collected
from tqconf.servers.server_spec import ServerSpec

SERVERS = [server for server in built_in_servers(real=True) if not server.slow]
LARGE = Gpu(0, "GPU-0", "large", 90, "580", 80 * GIB, 79 * GIB, unified=False)


@pytest.mark.parametrize(
    ("gpu", "cores", "processes", "servers", "fits"),
    [
        (LARGE, 16, 6, SERVERS, True),
        (replace(LARGE, free_bytes=24 * GIB), 16, 6, SERVERS, False),
        (replace(LARGE, unified=True), 16, 6, SERVERS, False),
        (LARGE, 8, 6, SERVERS, False),
        (LARGE, 16, 2, SERVERS, False),
        (LARGE, 16, 6, built_in_servers(real=True), False),
    ],
)
def test_servers_run_side_by_side_only_if_all_of_them_fit(monkeypatch, gpu, cores, processes, servers, fits):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 64 * GIB)

    assert fit_side_by_side(servers, gpu, processes) == fits


def case(name, file, **parameters):
    return SimpleNamespace(nodeid=name, name=name, path=Path(file), callspec=SimpleNamespace(params=parameters))


@pytest.mark.parametrize(
    ("server", "with_the_servers", "others"),
    [
        (SERVERS[0], ["test_copies", "test_cache_beyond_4_gib"], 2),
        (ServerSpec.of(load_recipe("sm120-qwen3.6-27b-k8v4")), ["test_copies", "test_cache_beyond_4_gib", "a", "b"], 0),
    ],
)
def test_what_does_not_fit_beside_the_servers_waits_in_their_process(server, with_the_servers, others):
    items = [case("test_copies", "test_canary.py", served=server)]
    items += [case(name, "test_memory.py") for name in ("test_cache_beyond_4_gib", "a", "b")]
    run = SimpleNamespace(target=SimpleNamespace(gpu=LARGE), gpus=[LARGE], side_by_side=False)

    run.collected = Collected({item.nodeid: "" for item in items}, groups_of(items, run))

    assert run.collected.groups == dict.fromkeys(with_the_servers, "served")
    assert other_processes(run, 6) == others
