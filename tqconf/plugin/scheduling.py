"""How `pytest -n` deals out cases."""

from xdist.scheduler import LoadScopeScheduling

# Cases under each of these share servers or a child process, which cost more to start than the cases do to run.
_TOGETHER = ("suites/e2e/", "suites/kernels/test_architecture.py", "suites/engine/test_planning.py")


class SharingScheduling(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        return next((prefix for prefix in _TOGETHER if nodeid.startswith(prefix)), nodeid)
