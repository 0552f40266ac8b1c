"""A canary copies its prompt. Every token has one right answer, by a wide margin."""

import math
from dataclasses import replace

import pytest

from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.tasks import Task, copy_task, edge_task, hop_task, longest_prompt, poison_prompt, short_task
from tqconf.canaries.vocabulary import POISON
from tqconf.e2e.copying import (
    all_right,
    assert_copies,
    assert_copies_together,
    assert_copies_with_prefix_hits,
    joining,
    one_by_one,
)
from tqconf.e2e.prefix_hits import assert_repeats_hit
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.outcomes.measurements import assert_at_least, assert_within, note
from tqconf.plugin.markers import judges_deployments, needs, requirement
from tqconf.servers.transport import ControlFailed
from tqconf.spec.needs import MinContext, Need

pytestmark = needs(Need.CANARY)

LADDER = [
    200,
    pytest.param(2000, marks=needs(MinContext(2400))),
    pytest.param(12_000, marks=needs(Need.MAY_CRASH, MinContext(13000))),
    pytest.param("limit", marks=needs(Need.HTTP_SERVER, Need.MAY_CRASH)),
]
MOST_POISON_TOKENS = 2**23


@requirement("E2E-1")
@needs(Need.CONTROL)
def test_control_copies(served: ServerUnderTest, seed: int) -> None:
    assert served.spec.control
    control = ServerUnderTest(served.source, served.spec.control)

    try:
        assert_copies(control, hop_task(min(2000, longest_prompt(control.context_length())), seed))
    except ControlFailed as failure:  # here the control is what is under test
        raise Violation("crash", str(failure), signature=failure.signature) from None


@requirement("E2E-2")
@pytest.mark.parametrize("context", LADDER)
@judges_deployments
def test_copies(served: ServerUnderTest, seed: int, context: int | str) -> None:
    """The answer reads a slot in every page."""
    longest = longest_prompt(served.context_length())

    assert_copies(served, hop_task(min(context, longest) if isinstance(context, int) else longest, seed))


@requirement("E2E-3")
@needs(Need.COMPLETIONS, Need.SPECULATION)
@judges_deployments
def test_drafts_are_both_accepted_and_rejected(served: ServerUnderTest, seed: int) -> None:
    """Each run ends in a wrong n-gram draft, unless a step ends there, which it cannot at both run lengths."""
    before = served.http_client().counters()
    blocks = min(10, served.context_length() // 70)
    tasks = [hop_task(32 * blocks + 4, (seed, run), stride=32, run=run) for run in (28, 29)]

    assert_copies(served, *tasks)

    counted = served.http_client().counted_since(before)
    drafted, accepted = counted.drafted, counted.accepted
    note("drafts accepted", f"{accepted} of {drafted}")
    assert_at_least("drafted tokens", drafted, 1, "no-speculation")
    assert_at_least("share of drafts accepted", accepted / drafted, 0.05, "wrong-acceptance")
    assert_at_least("rejected drafts", drafted - accepted, blocks // 2, "wrong-acceptance")
    if drafted == accepted:
        raise Inconclusive("no draft was rejected, since the prompt had to be short: give the server a longer context")
    if served.settings.speculation == "mtp":
        steps = max(sum(len(task.answer) - 1 for task in tasks) - accepted, 1)
        drafts = min(served.settings.drafts, drafted / steps)  # llama-server's builds differ in their default
        right = 1 - 1 / WRONG_DRAFT_EVERY
        expected = right * (1 - right**drafts) / (1 - right) / drafts  # a draft counts if all before it were right
        margin = 0.15 * math.sqrt(10 / blocks)  # five standard errors: ten blocks take 200 steps
        assert_within("share of drafts accepted", accepted / drafted, expected, margin, "wrong-acceptance")


@requirement("E2E-6")
@judges_deployments
def test_first_and_last_token_are_read(served: ServerUnderTest, seed: int) -> None:
    edges = [edge_task(served.canary, length, seed) for length in (12, min(1000, served.context_length() // 2))]

    assert_copies(served, copy_task(12, 9, seed), *edges)


@requirement("E2E-6")
@judges_deployments
def test_prompts_as_short_as_a_verify_step(served: ServerUnderTest, seed: int) -> None:
    """A runner may take a prompt of K+1 tokens for a verify step, and replay that graph."""
    assert_copies(served, *(short_task(length, seed) for length in range(1, max(served.settings.drafts, 3) + 4)))


@requirement("E2E-6")
@needs(Need.HTTP_SERVER, Need.MAY_CRASH)
@judges_deployments
def test_prompts_around_the_chunk_size(served: ServerUnderTest, seed: int) -> None:
    """The last chunk is as short as a decode or a verify step, and asks for something in the first."""
    chunk = min(served.settings.chunk, served.context_length() - 64)
    drafts = served.settings.drafts
    extras = sorted({-1, 0, 1, 2, drafts, drafts + 1, drafts + 2})

    assert_copies(served, *(copy_task(chunk + extra, 16, seed) for extra in extras))


@requirement("E2E-7")
@needs(Need.HTTP_SERVER, Need.MAY_CRASH)
@judges_deployments
def test_stale_slots_are_not_read(served: ServerUnderTest, seed: int) -> None:
    """The cache is first filled with a token whose key outbids every other, so whichever block comes next holds it."""
    length = min(served.context_length() - 8, 16_000)
    capacity = served.cache_tokens()[0] or 0
    prompts = math.ceil(min(capacity, MOST_POISON_TOKENS) / length) + 1
    note("poisoned", f"{prompts * length} tokens, in a cache of {served.describe_cache_size()}")
    poisoned = [served.connect().generate(poison_prompt(length, (seed, index)), 1) for index in range(prompts)]

    assert_copies(
        served,
        *(hop_task(min(length, longest_prompt(served.context_length())), (seed, "stale")) for length in (70, 200)),
    )
    if not 0 < capacity <= MOST_POISON_TOKENS:
        raise Inconclusive("the cache's size is unknown or too large, so the blocks that were read may not hold poison")
    if any(reply.tokens != [POISON] for reply in poisoned):
        raise Inconclusive("a prompt of poison was not answered with poison, so the cache may not hold any")


@requirement("E2E-8")
@needs(Need.HTTP_SERVER, Need.MAY_CRASH)
@judges_deployments
def test_requests_side_by_side(served: ServerUnderTest, seed: int) -> None:
    """The first is the longest, and outlasts the others. Each of those may meet it after a rejected draft."""
    unit = min(served.context_length() // 16, 128)
    others = [copy_task(unit - i, min(unit // 4, 16), seed) for i in range(12)]

    assert_copies_together(served, copy_task(4 * unit, 4 * unit - 3, seed), *others)


@requirement("E2E-8")
@needs(Need.HTTP_SERVER, Need.MAY_CRASH)
@judges_deployments
def test_long_prompt_joins_a_running_request(served: ServerUnderTest, seed: int) -> None:
    """For one step, the batch's longest request has no context while another has."""
    unit = min(served.context_length() // 8, 256)
    running, prompt = copy_task(unit + 3, unit, seed), copy_task(3 * unit, 8, seed)

    try:
        assert_copies_together(served, running, prompt)
    except Violation as violation:
        beside_short = [running, copy_task(16, 8, seed)]
        if violation.symptom != "wrong-in-a-batch":
            raise
        if not all_right(beside_short, joining(served.connect(), beside_short)):
            raise
        message = f"{violation.message}, and beside a shorter prompt"
        raise replace(violation, symptom="batch-drops-context", message=message) from None


def repeated_length(served: ServerUnderTest) -> int:
    return min(12_000, served.context_length() * 3 // 4, served.context_length() - 72)


@requirement("E2E-9")
@needs(Need.COMPLETIONS, Need.HTTP_SERVER, Need.MAY_CRASH)
@judges_deployments
def test_prefix_cache_cold_warm_and_after_another(served: ServerUnderTest, seed: int) -> None:
    """A, A, B, A. B shares the first half of A, and asks for something in it."""
    a = copy_task(repeated_length(served), 64, (seed, "a"))
    other = copy_task(len(a.prompt), 64, (seed, "b"))
    half = len(a.prompt) // 2
    b = Task([*a.prompt[:half], *other.prompt[half:-1], a.answer[7]], a.answer[8:])

    assert_copies_with_prefix_hits(served, a, a, b, a, least_hits=half // 2)


@requirement("E2E-9")
@needs(Need.COMPLETIONS, Need.HTTP_SERVER, Need.MAY_CRASH)
@judges_deployments
def test_prefix_cache_serves_each_repeat(served: ServerUnderTest, seed: int) -> None:
    """The length is odd, since a hybrid may keep a state only at the end of a prompt that fills its last block."""
    assert_repeats_hit(served, repeated_length(served) | 1, seed)


@requirement("E2E-9")
@needs(Need.LINKS, Need.HTTP_SERVER, Need.SLOTS, Need.MAY_CRASH)
@judges_deployments
def test_prompt_that_a_slot_holds_exactly(served: ServerUnderTest, seed: int) -> None:
    """After an answer of one token, a repeat has nothing left to compute, so the server has to take its state back."""
    task = copy_task(64, 1, (seed, "held"))

    assert_copies(served, task, task, send=one_by_one(cached=True, id_slot=0))
