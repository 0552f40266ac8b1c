"""The recurrent state in a decode step that has no drafts, and in a prompt that is given placeholders for them."""

import random

import pytest

from tqconf.canaries import links
from tqconf.canaries.link_tasks import chain_task
from tqconf.canaries.links import CLEAR_LATCHES, Spelled
from tqconf.canaries.rule import continuation
from tqconf.canaries.tasks import Task
from tqconf.canaries.vocabulary import FILLERS
from tqconf.e2e.copying import assert_copies, assert_copies_with_prefix_hits
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, NotApplicable
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.needs import MinContext, Need

# Steps without drafts and padded tails come more often with an n-gram drafter, which no built-in hybrid has.
pytestmark = [pytest.mark.slow, needs(Need.CANARY, Need.LINKS, Need.HTTP_SERVER, Need.SPECULATION, MinContext(1024))]
QUOTE = 8  # tokens; an n-gram drafter that needs a match of five still finds three to draft


def quoted_chain(count: int, seed: int) -> Task:
    """Return a chain whose prompt quotes its answer, but for every ninth token. After that one, no n-gram matches."""
    *words, start = chain_task(count, (seed, "quoted")).prompt
    filler = random.Random(seed).choice(FILLERS)
    opening = [*[filler] * max(links.DELAYS), Spelled(CLEAR_LATCHES).link, start]  # undoes what the quotes leave
    answer = continuation([*words, *opening], count)
    quotes = [token for at in range(0, count - QUOTE, QUOTE + 1) for token in [*answer[at : at + QUOTE], filler]]
    return Task([*words, *quotes, *opening], answer)


def padded(task: Task, length: int, generator: random.Random) -> Task:
    """Return the task with fillers before its prompt, which is then of this length."""
    return Task([*generator.choices(FILLERS, k=length - len(task.prompt)), *task.prompt], task.answer)


def assert_copies_with_drafts_missing(served: ServerUnderTest, *tasks: Task) -> None:
    """Check the tasks, that drafts were accepted, and that at least one step's worth of them was never made."""
    before = served.http_client().counters()
    assert_copies(served, *tasks)
    counted = served.http_client().counted_since(before)
    if not counted.accepted:
        raise Inconclusive("no draft was accepted")
    steps = sum(len(task.answer) - 1 for task in tasks) - counted.accepted
    if counted.drafted > served.settings.drafts * (steps - 1):
        raise NotApplicable("the server gives every step its drafts")


@requirement("E2E-22")
@needs(Need.COMPLETIONS)
def test_state_in_a_step_without_drafts(served: ServerUnderTest, seed: int) -> None:
    """The step before accepted drafts, so the state to go on from is not the one that a plain decode step reads."""
    assert_copies_with_drafts_missing(served, quoted_chain(200, seed))


@requirement("E2E-22")
@needs(Need.COMPLETIONS, Need.MAY_CRASH, Need.KNOWN_CONTEXT)
def test_state_where_the_context_has_no_room_for_drafts(served: ServerUnderTest, seed: int) -> None:
    """Each answer ends where the context does. Most then have a last step without drafts, whatever the drafter."""
    if Need.SLOTS in served.spec.meets:
        raise NotApplicable("llama-server cuts an answer short where its drafts would not fit the context")
    generator = random.Random(seed)
    tasks = []
    for index in range(32):
        chain = chain_task(8 + index % 4, (seed, "end", index))
        tasks.append(padded(chain, served.context_length() - len(chain.answer), generator))

    assert_copies_with_drafts_missing(served, *tasks)


@requirement("E2E-22")
@needs(Need.COMPLETIONS, Need.MAY_CRASH, MinContext(16384))
def test_state_after_a_prompt_tail_of_one_token(served: ServerUnderTest, seed: int) -> None:
    """A prefix hit may leave one token, which vLLM pads to a verify step. The state must not keep the padding.

    The padding leaves the convolution's window within three tokens, and not every answer needs it there.
    """
    block = served.connect().info().block_tokens or 0
    generator = random.Random(seed)
    tasks = []
    for index in range(16):
        chain = chain_task(8, (seed, "tail", index))
        if not len(chain.prompt) <= 2 * block < served.context_length() - len(chain.answer):
            raise NotApplicable("the server's block size is unknown, or two blocks do not suit this prompt")
        tasks += 2 * [padded(chain, 2 * block + 1, generator)]

    assert_copies_with_prefix_hits(served, *tasks, least_hits=1)
