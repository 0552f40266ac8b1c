"""The scheduler overrides xdist's private `_send_tests`. These tests fail if a release of xdist stops calling that."""

from types import SimpleNamespace

import pytest

from tqconf.plugin.scheduling import SharingScheduling
from tqconf.plugin.state import Collected


class Worker:
    shutting_down = False

    def __init__(self, name):
        self.gateway = SimpleNamespace(id=name)
        self.given = []
        self.done = 0

    def send_runtest_some(self, indices):
        self.given += indices

    def shutdown(self):
        self.shutting_down = True


def deal(groups, processes):
    """Run xdist's side of a session, and return the indices of the cases that each worker got."""
    cases = [f"case-{index}" for index in range(len(groups))]
    config = SimpleNamespace(getvalue=lambda name: processes * ["popen"], getoption=lambda name: None)
    collected = Collected(groups={case: group for case, group in zip(cases, groups, strict=True) if group})
    scheduler = SharingScheduling(config, None, SimpleNamespace(collected=collected))
    workers = [Worker(f"gw{index}") for index in range(processes)]
    for worker in workers:
        scheduler.add_node(worker)
    for worker in workers:
        scheduler.add_node_collection(worker, cases)
    scheduler.schedule()
    while busy := [worker for worker in workers if worker.done < len(worker.given)]:
        for worker in busy:
            worker.done += 1
            scheduler.mark_test_complete(worker, worker.given[worker.done - 1])
    return [worker.given for worker in workers]


@pytest.mark.parametrize("processes", [2, 3, 6, 30])
def test_group_goes_to_one_worker_and_the_other_cases_are_shared(processes):
    groups = 15 * ["served"] + 9 * ["planner"] + 20 * [None]

    given = deal(groups, processes)

    def workers_of(group):
        return sum(any(groups[index] == group for index in indices) for indices in given)

    assert sorted(index for indices in given for index in indices) == list(range(len(groups)))
    assert (workers_of("served"), workers_of("planner")) == (1, 1)
    assert workers_of(None) > 1
