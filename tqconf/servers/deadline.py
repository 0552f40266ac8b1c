"""A time limit for a whole HTTP exchange. httpx limits only each read, so every byte that comes starts it anew."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._end = time.monotonic() + self.seconds

    @property
    def seconds_left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    @contextmanager
    def enforced(self) -> Iterator[dict[str, Any]]:
        """Yield the `extensions` for one request of httpx. Its connection is shut down when the time is up."""
        finished = threading.Event()

        def trace(event: str, details: dict[str, Any]) -> None:
            if event.endswith(".connect_tcp.complete"):
                connection = details["return_value"].get_extra_info("socket").dup()  # TLS takes the original over
                threading.Thread(target=self._watch, args=(connection, finished), daemon=True).start()

        try:
            yield {"trace": trace}
        finally:
            finished.set()

    def _watch(self, connection: socket.socket, finished: threading.Event) -> None:
        with connection, suppress(OSError):
            while not finished.wait(min(self.seconds_left, threading.TIMEOUT_MAX)):
                if not self.seconds_left:
                    connection.shutdown(socket.SHUT_RDWR)
                    return
