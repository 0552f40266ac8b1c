"""In which order the cases run, and which of them one process has to run.

Servers take minutes to boot, and the large cases take much of the GPU. So one process runs the served cases, stops the
servers, and runs the large cases. Under `-n`, the other processes share the rest.
"""

import math
from collections.abc import Sequence

import pytest

from tqconf.machine.gpus import Gpu
from tqconf.plugin.markers import child_process_of, is_timed, needs_of, parameters_of, server_of
from tqconf.plugin.state import Run
from tqconf.servers.engines.base import Recipe
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.catalog import faults
from tqconf.spec.needs import Need

_SERVED = "served"


def _neighbours(gpus: Sequence[Gpu], processes: int) -> int:
    """Return how many other processes of `-n` share a GPU with one that serves."""
    return math.ceil(processes / max(len(gpus), 1)) - 1


def runs_alone(server: ServerSpec, gpus: Sequence[Gpu], processes: int) -> bool:
    """Tell whether a server needs the memory that the other processes of `-n` would take.

    A real model always does. A canary does if it would otherwise take turns with the servers that a wrong answer is
    checked against, since each failing case would then cost three boots.
    """
    if not gpus or not isinstance(server.source, Recipe):
        return False
    if not server.canary:
        return True
    recipes = [one.recipe for one in (server, server.control, server.without_speculation()) if one]

    def fit_beside(others: int) -> bool:
        return sum(map(MemoryBudget.now(gpus[0], others, recipes).share, recipes)) <= 1

    return fit_beside(0) and not fit_beside(_neighbours(gpus, processes))


def _plans(item: pytest.Item) -> bool:
    """Tell whether a case plans a deployment's cache. These go first, since they may refuse it outright."""
    return "deployment" in parameters_of(item) and child_process_of(item) == "subject_process"


def shows_a_known_fault(item: pytest.Item) -> bool:
    """Tell whether this is a known fault's smallest case, and one that needs neither a server nor a second process."""
    cases = {f"suites/{fault.case}" for fault in faults().values() if fault.seen_as and not fault.target}
    return item.nodeid in cases and not (server_of(item) or child_process_of(item))


def _group_of(item: pytest.Item) -> str | None:
    return _SERVED if server_of(item) or item.get_closest_marker("large") else child_process_of(item)


def groups_of(items: Sequence[pytest.Item], run: Run) -> dict[str, str]:
    """Return a group's name for each case that has to run in the same process as others."""
    if any(server_of(item) in run.servers_that_run_alone for item in items):
        return {item.nodeid: _SERVED for item in items}
    return {item.nodeid: group for item in items if (group := _group_of(item))}


def other_processes(run: Run, processes: int) -> int:
    """Return how many processes will take memory beside the one that serves."""
    other_cases = [case for case in run.collected.cases if run.collected.groups.get(case) != _SERVED]
    return min(_neighbours(run.gpus, processes), len(other_cases))


def servers_wanted(items: Sequence[pytest.Item]) -> list[ServerSpec]:
    """Return the servers that these cases are sure to use, in that order."""
    wanted = []
    for item in items:
        if server := server_of(item):
            compares = Need.CONTROL in needs_of(item) or is_timed(item)
            wanted += [server, server.control] if server.control and compares else [server]
    return wanted


def place_of(item: pytest.Item, run: Run) -> tuple[object, ...]:
    """Return a key to sort by: served cases, large ones, likely failures, each group, the rest, timed ones."""
    timed = is_timed(item)
    server = server_of(item)
    if _plans(item):
        return -1, not item.get_closest_marker("starts_a_deployment")
    if server is None:
        group = _group_of(item)
        may_well_fail = not (group or timed) and (item.nodeid in run.failed_last or shows_a_known_fault(item))
        return 1, group != _SERVED, not may_well_fail, group is None, group or "", timed
    # Each server's cases go together, since it may have to make room for the next. A real model does for its control.
    compares = timed or not {Need.CONTROL, Need.CACHE_EVIDENCE}.isdisjoint(needs_of(item))
    return 0, run.servers.index(server), compares and server.control is not None and not server.canary
