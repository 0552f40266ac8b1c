"""How `pytest -n` deals out cases."""

from typing import Any

import pytest
from xdist.scheduler import LoadScheduling

from tqconf.plugin.state import Run


class SharingScheduling(LoadScheduling):  # type: ignore[misc]
    """A scheduler that deals out cases in their order, two at a time, but never splits a group of `ordering.py`."""

    def __init__(self, config: pytest.Config, log: Any, run: Run) -> None:
        super().__init__(config, log)
        self._run = run

    def _send_tests(self, node: Any, num: int) -> None:
        groups = [self._run.collected.groups.get(self.collection[index]) for index in self.pending]
        count = min(num, 2)
        while count < len(groups) and groups[count] is not None and groups[count] == groups[count - 1]:
            count += 1
        super()._send_tests(node, count)
