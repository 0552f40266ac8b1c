"""The least hit, against vLLM's whole blocks. tests/long/test_prefix_hits.py has a real llama-server."""

from types import SimpleNamespace

import pytest

from tqconf.e2e.built_in import canary_server
from tqconf.e2e.prefix_hits import block_tokens, least_hit
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.servers.api import ServerInfo


@pytest.mark.parametrize(
    ("kind", "speculation", "reported_block", "block", "dropped_blocks"),
    [
        ("dense", None, 64, 64, 0),
        ("hybrid", None, 3072, 3072, 0),
        ("hybrid", "mtp", 3136, 3136, 1),
        ("hybrid", "mtp", 4128, 4128, 1),
        ("hybrid", "dflash", 784, 3136, 1),  # the server reports its smallest block
        ("gemma4", "mtp", 64, 128, 1),
    ],
)
def test_whole_blocks_are_enough_and_none_is_not(kind, speculation, reported_block, block, dropped_blocks):
    client = SimpleNamespace(info=lambda: ServerInfo("canary", block_tokens=reported_block))
    served = ServerUnderTest(
        SimpleNamespace(get=lambda spec: client), canary_server(kind, "4bit_nc", 16384, speculation)
    )

    least = least_hit(12_001, block_tokens(served), speculates=bool(speculation))

    assert 0 < least <= (12_000 // block - dropped_blocks) * block
