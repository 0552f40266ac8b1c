"""A prompt of one token beside verify steps."""

from tqconf.canaries.link_tasks import chain_task, idle_task
from tqconf.e2e.copying import assert_copies, assert_copies_together
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.blame import NOT_TURBOQUANT
from tqconf.outcomes.errors import Violation
from tqconf.plugin.markers import judges_deployments, needs, requirement
from tqconf.spec.needs import MinContext, Need


@requirement("E2E-22")
@needs(Need.CANARY, Need.LINKS, Need.HTTP_SERVER, Need.SPECULATION, Need.MAY_CRASH, MinContext(1024))
@judges_deployments
def test_prompt_of_one_token_joins_verify_steps(served: ServerUnderTest, seed: int) -> None:
    """vLLM pads such a prompt with placeholder drafts, which the new request's state must not keep."""
    running = chain_task(200, (seed, "one token"))
    assert_copies_together(served, running, *[idle_task(2)] * 3)
    assert_copies(served, idle_task(1))

    try:
        assert_copies_together(served, running, *[idle_task(1)] * 3)
    except Violation as failure:
        if failure.symptom not in ("wrong-in-a-batch", NOT_TURBOQUANT):
            raise
        raise Violation("one-token-prompt-in-a-batch", f"{failure.message}; a prompt of two tokens is right") from None
