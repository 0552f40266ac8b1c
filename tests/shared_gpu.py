"""A GPU that another process uses, against a clock that only moves when something waits or works."""

from tqconf.machine import gpu_load

NVML_LAG = 0.15


class SharedGpu:
    """The other process keeps it `percent` busy for `on` seconds, and then leaves it alone for `off` seconds.

    While it is on, switching to it costs a further percent that NVML does not show. NVML shows own work late.
    """

    name = "shared"

    def __init__(self, monkeypatch, on, off, start=0.0, percent=100, switching=0):
        self._on, self._off, self._percent, self._switching, self.now = on, off, percent, switching, start
        self._own_work = (0, 0)
        monkeypatch.setattr(gpu_load, "monotonic", lambda: self.now)
        monkeypatch.setattr(gpu_load, "sleep", self.wait)
        monkeypatch.setattr(gpu_load, "probe", SharedGpu.probe)

    def wait(self, seconds):
        self.now += seconds

    def _is_on(self):
        return self.now % (self._on + self._off) < self._on

    def _share_lost(self):
        return min((self._percent + self._switching) / 100, 2 / 3) if self._is_on() else 0

    def busy_percent(self):
        began, ended = self._own_work
        if began < self.now - NVML_LAG < ended:
            return 100
        return self._percent if self._is_on() else 0

    def probe(self):
        self.wait(1.2)  # to start
        shares = []
        for _ in range(10):
            self.wait(0.1)
            shares.append(self._share_lost())
        return sum(shares) / len(shares)

    def work(self, seconds=0.5):
        """Return how much longer than usual a piece of work takes. It gets at least a third of the GPU."""
        slowdown = 1 / (1 - self._share_lost())
        self._own_work = self.now, self.now + seconds
        self.wait(seconds)
        return slowdown
