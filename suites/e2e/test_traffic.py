"""Generated traffic. A server is put under it once, and each case judges one aspect of what came back."""

from contextlib import suppress

import pytest

from tqconf.e2e.bursts import assert_right_in_bursts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import NotApplicable
from tqconf.plugin.markers import judges_deployments, needs_traffic, requirement
from tqconf.traffic.findings import OF_OPERATIONS, OF_THE_CHAT_API, Aspect
from tqconf.traffic.judge import Traffic

pytestmark = needs_traffic
ANSWERS = [Aspect.TOKENS, Aspect.STREAM, Aspect.STATE, Aspect.ONE_TOKEN_PROMPT]
FIELDS = [Aspect.ENDING, Aspect.SAMPLING, Aspect.PENALTIES, Aspect.BIAS, Aspect.GRAMMAR, Aspect.LOGPROBS]
BOOKKEEPING = [
    Aspect.LIMITS,
    Aspect.USAGE,
    Aspect.PREFIX_HITS,
    Aspect.SHARED_PREFIX,
    Aspect.SALT,
    Aspect.DRAFTS,
    Aspect.IDLE,
]
AGENTS = [Aspect.CHAT, Aspect.REASONING, Aspect.TOOL_CALLS, Aspect.TOOL_STREAMS, Aspect.JSON_SCHEMA]


@requirement("E2E-25")
@judges_deployments
def test_traffic_runs_the_cache_short(served: ServerUnderTest, traffic: Traffic, case_id: str) -> None:
    traffic.assert_ran_short(served, case_id)


@requirement("E2E-25")
@judges_deployments
@pytest.mark.parametrize("aspect", ANSWERS)
def test_answers_under_traffic(served: ServerUnderTest, traffic: Traffic, aspect: Aspect, case_id: str) -> None:
    if aspect is Aspect.TOKENS and traffic.is_fast and not traffic.saved:
        with suppress(NotApplicable):  # traffic meets a known fault of this kind by chance, and could not name it
            assert_right_in_bursts(served, traffic.seed)

    traffic.assert_right(served, aspect, case_id)


@requirement("E2E-26")
@judges_deployments
@pytest.mark.parametrize("aspect", FIELDS)
def test_fields_under_traffic(served: ServerUnderTest, traffic: Traffic, aspect: Aspect, case_id: str) -> None:
    traffic.assert_right(served, aspect, case_id)


@requirement("E2E-27")
@judges_deployments
@pytest.mark.parametrize("aspect", BOOKKEEPING)
def test_bookkeeping_under_traffic(served: ServerUnderTest, traffic: Traffic, aspect: Aspect, case_id: str) -> None:
    traffic.assert_right(served, aspect, case_id)


@requirement("E2E-27")
@pytest.mark.parametrize("aspect", OF_OPERATIONS)
def test_operations_under_traffic(served: ServerUnderTest, traffic: Traffic, aspect: Aspect, case_id: str) -> None:
    traffic.assert_right(served, aspect, case_id)


@requirement("E2E-28")
@judges_deployments
@pytest.mark.parametrize("aspect", AGENTS)
def test_agents_under_traffic(served: ServerUnderTest, traffic: Traffic, aspect: Aspect, case_id: str) -> None:
    traffic.assert_right(served, aspect, case_id)


@requirement("E2E-28")
@pytest.mark.parametrize("aspect", OF_THE_CHAT_API)
def test_chat_api_under_traffic(served: ServerUnderTest, traffic: Traffic, aspect: Aspect, case_id: str) -> None:
    traffic.assert_right(served, aspect, case_id)
