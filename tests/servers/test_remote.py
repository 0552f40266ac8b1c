"""What the suite finds out about a server that someone else started."""

import pytest

from tests.servers.test_pool import TESTED, servers
from tqconf.servers import remote
from tqconf.servers.engines.vllm import VLLM
from tqconf.servers.transport import Gone


@pytest.mark.parametrize(("owner", "engine"), [("vllm", VLLM), ("vllm-frontend-rs", VLLM), ("someone", None)])
def test_engine_is_told_by_the_owner_of_its_model(tmp_path, owner, engine):
    with servers(tmp_path, tested=owner) as running:
        found = remote.probe(str(running.get(TESTED).transport.url), None, 30, may_crash=False)

    assert found.engine == engine


def test_server_that_is_gone_between_requests_is_not_blamed(tmp_path):
    with servers(tmp_path) as running:
        client = remote.connect(str(running.get(TESTED).transport.url), 30)
        client.assert_alive()

    with pytest.raises(Gone, match="tqconf diagnose"):
        client.assert_alive()
