"""A GPU that another process uses, against a clock that only moves when something waits or works."""

from tqconf.core import gpu_load


class SharedGpu:
    """The other process keeps it `percent` busy for `on` seconds, and then leaves it alone for `off` seconds."""

    name = "shared"

    def __init__(self, monkeypatch, on, off, start=0.0, percent=100):
        self._on, self._off, self._percent, self.now = on, off, percent, start
        monkeypatch.setattr(gpu_load, "monotonic", lambda: self.now)
        monkeypatch.setattr(gpu_load, "sleep", self.wait)

    def wait(self, seconds):
        self.now += seconds

    def busy_percent(self):
        return self._percent if self.now % (self._on + self._off) < self._on else 0

    def work(self, seconds=0.5):
        """Return how much longer than usual a piece of work takes. It gets at least a third of the GPU."""
        slowdown = 100 / max(100 - self.busy_percent(), 100 / 3)
        self.wait(seconds)
        return slowdown
