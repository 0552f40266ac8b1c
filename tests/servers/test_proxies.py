"""Proxy variables that httpx cannot use. No request is sent to a proxy."""

import sys

import pytest

from tests.servers.test_pool import TESTED, servers
from tqconf.outcomes.errors import HarnessError
from tqconf.servers import remote
from tqconf.servers.ports import reserve_port


@pytest.fixture(params=["socks5", "socks4"])
def proxy(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("ALL_PROXY", f"{request.param}://127.0.0.1:{reserve_port()}")


@pytest.mark.usefixtures("proxy")
def test_proxy_that_cannot_be_used_is_named():
    with pytest.raises(HarnessError, match=r"the proxy settings in .*ALL_PROXY.* cannot be used: .*(socksio|socks4)"):
        remote.connect(f"http://127.0.0.2:{reserve_port()}", 1)


@pytest.mark.usefixtures("proxy")
def test_server_on_this_machine_needs_no_proxy(tmp_path):
    with servers(tmp_path) as running:
        assert running.get(TESTED).generate([7], 1).tokens == [7]
