"""The case that a saved failure of traffic becomes, once it lies in a folder of own cases."""

import pytest

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.plugin.markers import needs_traffic, requirement
from tqconf.traffic.judge import Traffic


@requirement("E2E-25")
@needs_traffic
def test_replay(served: ServerUnderTest, traffic: Traffic, request: pytest.FixtureRequest) -> None:
    traffic.assert_stays_fixed(served, request.path)
