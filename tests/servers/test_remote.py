"""What the suite finds out about a server that someone else started."""

import pytest

from tests.servers.test_pool import TESTED, servers
from tqconf.servers import remote
from tqconf.servers.engines.vllm import VLLM


@pytest.mark.parametrize(("owner", "engine"), [("vllm", VLLM), ("vllm-frontend-rs", VLLM), ("someone", None)])
def test_engine_is_told_by_the_owner_of_its_model(tmp_path, owner, engine):
    with servers(tmp_path, tested=owner) as running:
        found = remote.probe(str(running.get(TESTED).transport.url), None, 30, may_crash=False)

    assert found.engine == engine
