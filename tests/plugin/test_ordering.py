"""Which cases one process runs, and whether servers get processes of their own."""

import os
from dataclasses import replace

import pytest

from tqconf.core.gpus import GIB, Gpu
from tqconf.e2e.built_in import built_in_servers
from tqconf.plugin.ordering import fit_side_by_side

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

    assert fit_side_by_side(servers, gpu, processes) == fits
