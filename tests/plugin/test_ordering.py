"""In which order the cases run, and which of them one process runs. Only markers and fixtures decide that."""

import os
from types import SimpleNamespace

import pytest

from tests import scripted_gpus
from tests.support import load_recipe
from tqconf.e2e.built_in import built_in_servers
from tqconf.machine import host_memory
from tqconf.machine.gpus import GIB, all_gpus
from tqconf.plugin.ordering import groups_of, other_processes, place_of, runs_alone
from tqconf.plugin.state import Collected
from tqconf.servers.server_spec import ServerSpec

SERVERS = [server for server in built_in_servers(real=True) if not server.slow]


def case(name, *markers, fixtures=(), **parameters):
    return SimpleNamespace(
        nodeid=f"suites/e2e/test_it.py::{name}",
        name=name,
        fixturenames=fixtures,
        callspec=SimpleNamespace(params=parameters),
        get_closest_marker=lambda marker: marker if marker in markers else None,
        iter_markers=lambda marker: [],
    )


def cases_of_each_kind(server):
    return [
        case("timed", "throughput"),
        case("plans", fixtures=["subject_process"]),
        case("plain"),
        case("large", "large"),
        case("compiles", fixtures=["compiler_process"]),
        case("plans too", fixtures=["drivers", "subject_process"]),
        case("served", served=server),
    ]


def test_large_cases_follow_the_served_ones_and_each_group_stays_together():
    run = SimpleNamespace(servers=SERVERS, servers_that_run_alone=set(), failed_last=set())

    items = sorted(cases_of_each_kind(SERVERS[0]), key=lambda item: place_of(item, run))

    groups = groups_of(items, run)
    assert [(item.name, groups.get(item.nodeid)) for item in items] == [
        ("served", "served"),
        ("large", "served"),
        ("compiles", "compiler_process"),
        ("plans", "subject_process"),
        ("plans too", "subject_process"),
        ("plain", None),
        ("timed", None),
    ]


@pytest.mark.parametrize(
    ("gpu", "processes", "real_model", "others"),
    [
        (scripted_gpus.H100, 6, False, 5),
        (scripted_gpus.H100, 6, True, 0),
        (scripted_gpus.RTX_3090, 3, False, 2),
        (scripted_gpus.RTX_3090, 5, False, 4),
        (scripted_gpus.RTX_3090, 7, False, 0),  # only two of a failing case's three servers would fit beside six
    ],
)
def test_other_processes_get_cases_only_if_the_servers_leave_them_room(monkeypatch, gpu, processes, real_model, others):
    scripted_gpus.install(monkeypatch, [gpu])
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 64 * GIB)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4))
    server = ServerSpec.of(load_recipe("sm120-qwen3.6-27b-k8v4")) if real_model else SERVERS[2]
    gpus, items = all_gpus(), cases_of_each_kind(server)
    run = SimpleNamespace(gpus=gpus, servers_that_run_alone={server} if runs_alone(server, gpus, processes) else set())

    run.collected = Collected({item.nodeid: "" for item in items}, groups_of(items, run))

    assert other_processes(run, processes) == others
