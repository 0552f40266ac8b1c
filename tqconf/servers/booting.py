"""Tell a boot that is slow from one that hangs. A server that downloads, compiles or loads is making progress."""

from dataclasses import dataclass

from tqconf.servers.ports import HOST, accepts_connections
from tqconf.servers.process import ServerProcess, WorkDone

BOOT_SECONDS = 3600  # one cold boot on a GB10 was reported at 17 minutes
IDLE_FACTOR = 10  # times the silence that a serving server is allowed: what a container does cannot be seen
BUSY_SHARE = 0.02  # of a core; a process that only waits takes less
DOWNLOAD_RATE = 100_000  # bytes a second to the disk
UNREACHABLE_SECONDS = 20  # after a server has said that it listens


@dataclass(frozen=True)
class TimeLimits:
    silence: float  # after a request
    chosen_boot: float | None = None

    @property
    def boot(self) -> float:
        return self.chosen_boot or max(BOOT_SECONDS, self.idle_boot)

    @property
    def idle_boot(self) -> float:
        return IDLE_FACTOR * self.silence


class BootWatch:
    def __init__(self, process: ServerProcess, limits: TimeLimits) -> None:
        self._process = process
        self._limits = limits
        self._work = WorkDone()
        self._age = 0.0  # of the process, at the last look
        self._idle_seconds = 0.0
        self._download_seconds = 0.0
        self._announced_at: float | None = None  # the age at which it was first seen to say that it listens
        self._was_reached = False

    def unreachable(self, port: int) -> str | None:
        """Say so if the server has listened for a while, on a loopback that is not this machine's."""
        if self._was_reached or port not in self._process.announced_ports:
            return None
        self._announced_at = self._announced_at or self._process.age
        self._was_reached = accepts_connections(port)
        if self._was_reached or self._process.age - self._announced_at < UNREACHABLE_SECONDS:
            return None
        return (
            f"the server says that it listens on {HOST}:{port}, but nothing answers there, so its container is not on "
            "this machine's network. In Docker Desktop, turn on Settings > Resources > Network > Enable host "
            "networking. With a rootless or remote daemon, run the suite inside the image"
        )

    def overdue(self) -> str | None:
        """Look at the server, and say which limit it has passed, if any. The time of a download does not count."""
        if self._process.age - self._age >= 1:
            self._look()
        if self._idle_seconds > self._limits.idle_boot:
            return f"it made no progress for {self._limits.idle_boot:g} s, which is {IDLE_FACTOR} times --tq-timeout"
        if self._age - self._download_seconds > self._limits.boot:
            return f"it was not ready after the {self._limits.boot:g} s of --tq-boot-timeout"
        return None

    def _look(self) -> None:
        before, now = self._work, self._process.work()
        seconds = self._process.age - self._age
        self._work = now
        self._age += seconds
        downloads = now.stored_bytes - before.stored_bytes >= DOWNLOAD_RATE * seconds
        computes = now.cpu_seconds - before.cpu_seconds >= BUSY_SHARE * seconds
        if downloads or computes or now.moved_bytes > before.moved_bytes or now.lines > before.lines:
            self._idle_seconds = 0
        else:
            self._idle_seconds += seconds
        if downloads:
            self._download_seconds += seconds

    def __str__(self) -> str:
        parts = [f"{self._process.age:.0f} s", f"{self._work.cpu_seconds:.0f} s of CPU time"]
        if megabytes := self._work.stored_bytes // 10**6:
            parts.append(f"{megabytes:,} MB downloaded or written")
        if self._idle_seconds:
            parts.append(f"idle for {self._idle_seconds:.0f} s")
        return ", ".join(parts)
