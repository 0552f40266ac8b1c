"""Whatever the engine keeps between steps decides some token. docs/how-it-works.md has the list."""

from collections.abc import Sequence
from itertools import pairwise

import pytest

from tqconf.canaries.link_tasks import chain_task, idle_task, recall_task, scattered_links
from tqconf.canaries.tasks import Task, copy_task
from tqconf.e2e.copying import (
    NEVER_TOGETHER,
    assert_copies,
    assert_copies_together,
    assert_copies_with_prefix_hits,
    joining,
    one_by_one,
    require_batches,
    shared_a_batch,
)
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive
from tqconf.plugin.markers import judges_deployments, needs, requirement
from tqconf.servers.api import Reply, Server
from tqconf.spec.needs import MinContext, Need

pytestmark = [judges_deployments, needs(Need.CANARY, Need.LINKS, MinContext(1024))]
LONGEST_TEXT = 40_000  # more than the largest chunk that people use
MOST_BLOCKS = 4096


def longest_text(served: ServerUnderTest) -> int:
    """Return how long a text can be, with room for an echo of a link in every 16 tokens."""
    return min(served.context_length() * 15 // 16 - 16, LONGEST_TEXT)


def longest_chain(served: ServerUnderTest) -> int:
    """Return a number of links that, where there is room, is more than a block of the hybrid's cache holds."""
    return min(served.context_length() // 16, 1000)


@requirement("E2E-22")
def test_state_through_decode_and_verify_steps(served: ServerUnderTest, seed: int) -> None:
    """A latch changes at every few tokens, so a rejected draft that stays in the state shows."""
    assert_copies(served, chain_task(longest_chain(served), seed))


@requirement("E2E-22")
@needs(Need.MAY_CRASH)
def test_state_across_the_chunks_of_a_prompt(served: ServerUnderTest, seed: int) -> None:
    assert_copies(served, recall_task(scattered_links(longest_text(served), seed, far=False, holding=True)))


@requirement("E2E-22")
@needs(Need.COMPLETIONS, Need.HTTP_SERVER, Need.MAY_CRASH, MinContext(8192))
@pytest.mark.parametrize("holding", [True, False])
def test_state_after_a_prefix_hit(served: ServerUnderTest, seed: int, holding: bool) -> None:
    """A conversation grows, is asked again, and is taken back. Each turn echoes what it may have to compute.

    Before each turn comes a request that is likely to end on accepted drafts, in the runner's slot that the turn gets.
    """
    text = scattered_links(7600, (seed, holding), far=False, holding=holding)
    turns: list[Task] = []
    for index, end in enumerate([2600, 5000, 7600, 7600, 3800]):
        turns += [copy_task(20, 9, (seed, index)), recall_task(text[:end], start=max(end - 2400, 0))]

    assert_copies_with_prefix_hits(served, *turns, least_hits=1)


@requirement("E2E-22")
@needs(Need.COMPLETIONS, Need.HTTP_SERVER, Need.MAY_CRASH, MinContext(8192))
def test_next_turn_starts_from_what_decoding_left(served: ServerUnderTest, seed: int) -> None:
    """Each turn's prompt is the one before with its answer, so a prefix hit meets what decode steps wrote."""
    whole = chain_task(longest_chain(served), (seed, "turns"), and_back=True)
    ends = [0, *(len(whole.answer) * share // 20 for share in (9, 10, 11))]
    turns = [Task([*whole.prompt, *whole.answer[:start]], whole.answer[start:end]) for start, end in pairwise(ends)]
    last = Task([*whole.prompt, *whole.answer[: ends[-1]]], whole.answer[ends[-1] :])

    assert_copies_with_prefix_hits(served, *turns, last, least_hits=1)


@requirement("E2E-22")
@needs(Need.HTTP_SERVER, Need.MAY_CRASH)
def test_new_request_starts_with_no_state(served: ServerUnderTest) -> None:
    """Earlier requests leave raised latches all over the pool. A runner may take a short prompt for a decode step."""
    blocks = served.connect().info().blocks or 0
    earlier = [idle_task(8, raising=True)] * (min(blocks, MOST_BLOCKS) // 2)  # each takes two blocks or more
    lengths = [*range(1, max(served.settings.drafts, 3) + 3), 70]
    turns = [task for length in 3 * lengths for task in (idle_task(8, raising=True), idle_task(length))]
    if Need.SLOTS in served.spec.meets:  # a slot has one state, so there is no pool to fill
        assert_copies(served, *turns, send=one_by_one(id_slot=0))
        return

    assert_copies(served, *earlier, *turns)

    if not 0 < blocks <= MOST_BLOCKS:
        raise Inconclusive("the cache's size is unknown or too large, so the states that were used may have been fresh")


@requirement("E2E-22")
@needs(Need.HTTP_SERVER, Need.MAY_CRASH)
def test_side_by_side_each_request_starts_with_no_state(served: ServerUnderTest, seed: int) -> None:
    """One after another, a request's state may always get the block that held the last one's keys, and never a latch.

    Here a request leaves from one to four blocks of keys on top of its state. Another takes the topmost and goes on
    decoding, so that a prompt beside it, as short as its steps, reaches the state.
    """
    require_batches(served)
    assert_copies(served, chain_task(64, seed))  # a fault that needs no batch has a clearer symptom without one
    block = served.connect().info().block_tokens or 0

    def alone_and_then_joining(server: Server, tasks: Sequence[Task]) -> list[Reply]:
        return [*one_by_one()(server, tasks[:1]), *joining(server, tasks[1:])]

    overlaps = []
    for blocks in range(4):
        raising = idle_task(min(blocks * block + 8, served.context_length() - 8), raising=True)
        tasks = [raising, chain_task(64, (seed, blocks)), *[idle_task(served.settings.drafts + 1)] * 3]
        _, *together = assert_copies(served, *tasks, send=alone_and_then_joining)
        overlaps.append(shared_a_batch(together))
    if not any(overlaps):
        raise Inconclusive(NEVER_TOGETHER)


@requirement("E2E-22")
@needs(Need.HTTP_SERVER, Need.MAY_CRASH)
def test_states_side_by_side(served: ServerUnderTest, seed: int) -> None:
    """Prompts join a batch of decode or verify steps. Each is shorter than the running request, which outlasts them."""
    prompts = [recall_task(scattered_links(90 + 7 * index, seed, far=False)) for index in range(12)]
    chains = [chain_task(16 + index, seed) for index in range(6)]

    assert_copies_together(served, chain_task(longest_chain(served), (seed, "beside")), *prompts, *chains)


@requirement("E2E-23")
@needs(Need.MAY_CRASH)
def test_outputs_inside_a_prompt(served: ServerUnderTest, seed: int) -> None:
    """Links in the prompt's second half look into its first, which is in the cache by then if the prompt has chunks."""
    assert_copies(served, recall_task(scattered_links(longest_text(served), seed, far=True)))


@requirement("E2E-23")
def test_slots_that_decode_and_verify_steps_wrote(served: ServerUnderTest, seed: int) -> None:
    """The second half of the answer reads the slot of each token of its first half."""
    assert_copies(served, chain_task(longest_chain(served) // 4, seed, and_back=True))
