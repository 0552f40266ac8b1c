"""How `pytest -n` deals out cases."""

from typing import Any

from xdist.scheduler import LoadScheduling

from tqconf.plugin.state import AFTER_THE_SERVERS

# Cases under each of these share servers or a child process, which cost more to start than the cases do to run.
_TOGETHER = (
    ("suites/e2e/", AFTER_THE_SERVERS),
    ("suites/kernels/test_architecture.py",),
    ("suites/engine/test_planning.py",),
)


class SharingScheduling(LoadScheduling):  # type: ignore[misc]
    """A scheduler that deals out cases in their order, two at a time, but never splits those that belong together."""

    def _send_tests(self, node: Any, num: int) -> None:
        waiting = [self.collection[index] for index in self.pending]
        count = min(num, 2)
        for group in _TOGETHER:
            while count < len(waiting) and waiting[count - 1].startswith(group) and waiting[count].startswith(group):
                count += 1
        super()._send_tests(node, count)
