"""A step's budget can run out anywhere in a prompt. The state at that cut must not be cached as a block's."""

from functools import partial

from tqconf.canaries.link_tasks import recall_task, scattered_links
from tqconf.canaries.tasks import copy_task
from tqconf.e2e.copying import assert_copies, require_batches, right_tokens
from tqconf.e2e.server_under_test import ServerUnderTest, passing
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import assert_at_least
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.needs import MinContext, Need

BURSTS = 3  # where the cut falls depends on when the prompts reach the scheduler


def assert_right_after_a_cut(served: ServerUnderTest, seed: object) -> None:
    """Send two short prompts behind two that use up each step's budget, and then continue the short ones.

    Each is continued twice, since under speculation a hit gives up the last block that matches.
    """
    client = served.http_client()
    block = client.info().block_tokens or 0
    context = served.context_length()
    if not 64 <= block <= context // 4:
        raise NotApplicable("the server's block size is unknown, or does not suit this prompt")
    before = client.counters()
    for burst in range(BURSTS):
        long_length = context - 8 - burst * block // BURSTS
        long_prompts = [copy_task(long_length, 1, (seed, burst, place)).prompt for place in range(2)]
        texts = [scattered_links(2 * block + 48, (seed, burst, place), far=False) for place in range(2)]
        client.generate_together([*long_prompts, texts[0][: block + 32], texts[1][: block + 16]], 1)

        for task in 2 * [recall_task(text, start=block - 32) for text in texts]:
            right = right_tokens(task, client.generate(task.prompt, len(task.answer), cached=True))
            assert_at_least("right tokens after a prefix hit", right, len(task.answer), "recurrent-state-lost")
    if not client.counted_since(before).cached:
        raise Inconclusive("the server's prefix cache had no hit, so nothing about it was shown")


@requirement("E2E-22")
@needs(Need.CANARY, Need.LINKS, Need.HTTP_SERVER, Need.MAY_CRASH, MinContext(8192))
def test_state_of_a_prompt_that_others_cut_short(served: ServerUnderTest, seed: int) -> None:
    assert_copies(served, recall_task(scattered_links(1200, seed, far=False)))
    require_batches(served)
    if not (served.settings.caches_prefixes and served.connect().info().caches_prefixes):
        raise NotApplicable("the server's prefix cache is off")
    if served.settings.chunk > served.context_length():
        raise NotApplicable("a step's budget exceeds the context, so no prompt is sure to be cut")

    check = partial(assert_right_after_a_cut, seed=seed)
    try:
        check(served)
    except Violation as failure:
        raise blame_by_control(failure, control_passes=served.ask_control(passing(check))) from None
