"""In which order the cases run, and which of them one process has to run.

Servers take minutes to boot, and the cases at real sizes take much of the GPU. So one process usually serves, and runs
those cases once its servers have stopped. Where all of that fits at once, each canary has a process of its own, and so
do the large cases.
"""

import math
import os
from collections.abc import Sequence

import pytest

from tqconf.machine import host_memory
from tqconf.machine.gpus import BYTES_PER_PROCESS, LARGE_STEP_BYTES, Gpu
from tqconf.plugin.markers import needs_of, server_of
from tqconf.plugin.state import Run
from tqconf.servers.memory_budget import CORES_PER_SERVER, HOST_BYTES_PER_PROCESS, host_bytes_of
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.needs import Need

_SERVED = "served"
_LARGE_CASES = "test_scale.py"
_LARGE_CACHE = "beyond_4_gib"  # in a case's name
_WITH_A_CHILD_PROCESS = {  # which costs more than their cases do, so those of the planner share one
    "test_architecture.py": "test_architecture.py",
    **dict.fromkeys(("test_deployment_plan.py", "test_deployment_memory.py"), "test_deployment_plan.py"),
    **dict.fromkeys(("test_planning.py", "test_planning_edges.py", "test_block_pool.py"), "test_planning.py"),
}


def fit_side_by_side(servers: Sequence[ServerSpec], gpu: Gpu, processes: int) -> bool:
    """Tell whether these servers, their controls and the large cases can all run at once, beside the other cases."""
    canaries = {server.canary for server in servers}
    if gpu.unified or len(canaries) < 2 or processes < len(canaries) + 2:
        return False
    recipes = {spec.recipe for server in servers for spec in (server, server.control) if spec}
    for_servers = sum(recipe.engine.canary_bytes(recipe) for recipe in recipes)
    has_memory = for_servers + LARGE_STEP_BYTES + processes * BYTES_PER_PROCESS <= gpu.free_bytes
    on_host = sum(map(host_bytes_of, recipes)) + processes * HOST_BYTES_PER_PROCESS
    has_memory &= on_host <= host_memory.available_bytes()
    return has_memory and CORES_PER_SERVER * len(recipes) <= len(os.sched_getaffinity(0))


def is_timed(item: pytest.Item) -> bool:
    return item.get_closest_marker("throughput") is not None


def _is_large(item: pytest.Item, run: Run) -> bool:
    """Tell whether a case takes more of the GPU than a process is sure to get beside the servers."""
    with_large_cache = _LARGE_CACHE in item.name and run.target.gpu is not None and not run.side_by_side
    return item.path.name == _LARGE_CASES or with_large_cache


def _group_of(item: pytest.Item, run: Run) -> str | None:
    if server := server_of(item):
        return server.canary.name if run.side_by_side and server.canary else _SERVED
    if _is_large(item, run):
        return _LARGE_CASES if run.side_by_side else _SERVED
    return _WITH_A_CHILD_PROCESS.get(item.path.name)


def groups_of(items: Sequence[pytest.Item], run: Run) -> dict[str, str]:
    """Return a name for each case that is the same for all which one process has to run. Any will do for the others."""
    if run.target.gpu and any(not server.canary for server in filter(None, map(server_of, items))):
        return {item.nodeid: _SERVED for item in items}  # a real model leaves no room for another process
    return {item.nodeid: group for item in items if (group := _group_of(item, run))}


def other_processes(run: Run, processes: int) -> int:
    """Return how many processes will take memory beside one that serves. Side by side, all are known to fit."""
    other_cases = [case for case in run.collected.cases if run.collected.groups.get(case) != _SERVED]
    return 0 if run.side_by_side else min(math.ceil(processes / max(len(run.gpus), 1)) - 1, len(other_cases))


def servers_wanted(items: Sequence[pytest.Item]) -> list[ServerSpec]:
    """Return the servers that these cases are sure to use, in that order."""
    wanted = []
    for item in items:
        if server := server_of(item):
            compares = Need.CONTROL in needs_of(item) or is_timed(item)
            wanted += [server, server.control] if server.control and compares else [server]
    return wanted


def place_of(item: pytest.Item, run: Run) -> tuple[object, ...]:
    """Return a key to sort the cases by. Served cases come first, and those that need the GPU to themselves late."""
    timed = is_timed(item)
    server = server_of(item)
    if server is None:
        return 1, not _is_large(item, run), timed
    if run.side_by_side:  # a control takes the longest to boot, so cases that are likely to ask it come later
        return 0, _group_of(item, run), timed, Need.CONTROL in needs_of(item), Need.SPECULATION in server.meets
    # Each server's cases go together, since it may have to make room for the next. A real model does for its control.
    compares = timed or not {Need.CONTROL, Need.CACHE_EVIDENCE}.isdisjoint(needs_of(item))
    return 0, run.servers.index(server), compares and server.control is not None and not server.canary
