"""Give each server a port of its own.

A server takes seconds to start listening, and its port looks free until then. If a second one got that port, the
control could answer for the server under test.
"""

import errno
import random
import socket
from contextlib import ExitStack

from tqconf.outcomes.errors import HarnessError

HOST = "127.0.0.1"
PORTS = range(20_000, 30_000)  # below those that Linux hands out by itself, as it does to vLLM's engine
_reservations: list[ExitStack] = []


def accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def reserve_port() -> int:
    """Return a free port, which no run on this machine gets again while this process lives."""
    for port in random.Random().sample(PORTS, len(PORTS)):
        try:
            with ExitStack() as on_failure:
                reservation = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                reservation.bind(f"\0tqconf-port-{port}")  # an abstract name has one owner, and leaves no file behind
                with socket.socket() as probe:
                    probe.bind((HOST, port))
                _reservations.append(on_failure.pop_all())
            return port
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise HarnessError(f"cannot reserve a port for a server: {error.strerror}") from None
    raise HarnessError(f"no port from {PORTS[0]} to {PORTS[-1]} is free for a server")
