"""Traffic that only `tqconf check` and `isolate` send, since its sizes follow from the server's flags."""

from tqconf.e2e.bursts import assert_right_in_bursts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.plugin.markers import for_deployments, needs, requirement
from tqconf.spec.needs import Need

pytestmark = for_deployments


@requirement("E2E-8")
@needs(Need.COMPLETIONS, Need.CANARY, Need.HTTP_SERVER, Need.MAY_CRASH)
def test_prompts_that_arrive_at_once(served: ServerUnderTest, seed: int) -> None:
    assert_right_in_bursts(served, seed)
