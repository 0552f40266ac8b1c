"""In which order the cases run, and which of them one process has to run.

Servers take minutes to boot, and the cases at real sizes take much of the GPU. So one process usually serves, and runs
those cases once its servers have stopped. Where all of that fits at once, each canary has a process of its own, and so
do the large cases.
"""

import os
from collections.abc import Sequence

import pytest

from tqconf.core.gpus import BYTES_PER_PROCESS, LARGE_STEP_BYTES, Gpu
from tqconf.plugin.markers import needs_of, server_of
from tqconf.plugin.state import Run
from tqconf.servers.launcher import CORES_PER_SERVER
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.needs import Need

_LARGE_CASES = "test_scale.py"
_WITH_A_CHILD_PROCESS = {  # which costs more than their cases do, so those of the planner share one
    "test_architecture.py": "test_architecture.py",
    "test_deployment_plan.py": "test_deployment_plan.py",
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
    return has_memory and CORES_PER_SERVER * len(recipes) <= len(os.sched_getaffinity(0))


def group_of(item: pytest.Item, run: Run) -> str | None:
    """Return a name that is the same for all cases that one process has to run, or None if any process will do."""
    if server := server_of(item):
        return server.canary.name if run.side_by_side and server.canary else "served"
    if item.path.name == _LARGE_CASES:
        return _LARGE_CASES if run.side_by_side else "served"
    return _WITH_A_CHILD_PROCESS.get(item.path.name)


def place_of(item: pytest.Item, run: Run) -> tuple[object, ...]:
    """Return a key to sort the cases by. Served cases come first, and those that need the GPU to themselves late."""
    timed = item.get_closest_marker("throughput") is not None
    server = server_of(item)
    if server is None:
        return 1, item.path.name != _LARGE_CASES, timed
    if not run.side_by_side:  # each server's cases go together, since it may have to make room for the next
        return 0, run.servers.index(server)
    # A control takes the longest to boot, so cases that are likely to ask it come later.
    return 0, group_of(item, run), timed, Need.CONTROL in needs_of(item), Need.SPECULATION in server.meets
