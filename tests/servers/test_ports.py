import socket
import subprocess
import sys

import pytest

from tests.support import ROOT
from tqconf.outcomes.errors import HarnessError
from tqconf.servers import ports
from tqconf.servers.ports import reserve_port


def test_port_of_a_server_that_does_not_listen_yet_is_not_taken(monkeypatch):
    monkeypatch.setattr(ports, "PORTS", [reserve_port()])

    with pytest.raises(HarnessError, match="is free for a server"):
        reserve_port()


def test_port_of_another_run_is_not_taken():
    program = f"from tqconf.servers import ports; ports.PORTS = [{reserve_port()}]; ports.reserve_port()"

    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)

    assert "is free for a server" in done.stderr


def test_port_that_another_program_listens_on_is_not_taken(monkeypatch):
    with socket.create_server((ports.HOST, 0)) as other:
        monkeypatch.setattr(ports, "PORTS", [other.getsockname()[1]])

        with pytest.raises(HarnessError, match="is free for a server"):
            reserve_port()


def test_server_can_listen_on_its_reserved_port():
    port = reserve_port()

    with socket.socket() as server:
        server.bind((ports.HOST, port))
        server.listen()
        assert server.getsockname() == (ports.HOST, port)
