"""For a server that has only chat. It gives no log-probabilities, and hardly any counters."""

import random

from tqconf.canaries import pieces, tokenizer
from tqconf.canaries.link_tasks import recall_task, scattered_links
from tqconf.canaries.tasks import copy_task
from tqconf.canaries.vocabulary import FILLERS, WORDS, text_of
from tqconf.e2e import text_prompts
from tqconf.e2e.control_record import recorded
from tqconf.e2e.copying import assert_copies, assert_copies_with_prefix_hits
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.text import TooWeak, assert_repeats, repeats_all
from tqconf.outcomes.errors import Inconclusive
from tqconf.outcomes.measurements import assert_at_least, note
from tqconf.plugin.markers import asks_control, judges_deployments, needs, requirement
from tqconf.spec.needs import MinContext, Need

pytestmark = needs(Need.CHAT_ONLY)
TIES = 64


@requirement("E2E-13")
@needs(Need.REAL_MODEL)
@asks_control(lambda case: repeats_all(case.control, text_prompts.SENTENCES))
def test_repeats_sentences(served: ServerUnderTest) -> None:
    """A wrong answer counts only against a control."""
    try:
        assert_repeats(served, text_prompts.SENTENCES)
    except TooWeak as excuse:
        raise Inconclusive(f"the server cannot repeat one sentence: {excuse}") from None


@recorded
def choices_in_ties(served: ServerUnderTest, seed: int) -> list[int]:
    """Ask for the word after `a`, where b and c have followed it once each. Only rounding parts those two."""
    generator = random.Random(f"ties {seed}")
    choices = []
    for _ in range(TIES):
        fillers, (a, b, c) = 3 * [generator.choice(FILLERS)], generator.sample(WORDS, 3)
        said = served.connect().generate([*fillers, a, b, *fillers, a, c, *fillers, a], 1).tokens
        if said not in ([b], [c]):
            raise Inconclusive("the canary took neither of two tied words, so its choices show nothing")
        choices += said
    return choices


@requirement("E2E-5")
@needs(Need.CANARY, Need.CONTROL)
@asks_control(lambda case: choices_in_ties(case.control, case.seed))
@judges_deployments
def test_cache_breaks_ties_unlike_the_control(served: ServerUnderTest, seed: int) -> None:
    """A quantized cache tosses a coin of its own for each tie. This cannot tell how many bits it has."""
    own = choices_in_ties(served, seed)
    controls = choices_in_ties(served.require_control(), seed)

    unlike = sum(one != other for one, other in zip(own, controls, strict=True))
    least = TIES / 2 - 5 * TIES**0.5 / 2  # half of them, less five standard errors
    assert_at_least("ties that go the other way than the control's", unlike, least, "not-quantized")


@requirement("E2E-3")
@needs(Need.CANARY, Need.SPECULATION, MinContext(1280))
@judges_deployments
def test_drafts_are_accepted(served: ServerUnderTest, seed: int) -> None:
    """The drafter is wrong in every step, so the answer is right only if drafts are rejected too."""
    task = copy_task(600, 580, seed)
    assert_copies(served, task)

    share = served.http_client().accepted_share(text_of(*task.prompt), len(task.answer))

    if share is None:
        raise Inconclusive("the server does not tell how many drafts it accepts")
    note("share of drafts accepted", f"{share:.2f}")
    # Of 15 drafts, 2.6 are right, with a standard error of 0.2 in 160 steps. The share may be one draft too low.
    assert_at_least("share of drafts accepted", share, (2.6 - 5 * 0.2 - 1) / 15, "wrong-acceptance")


@requirement("E2E-9")
@needs(Need.CANARY, Need.LINKS, Need.MAY_CRASH, MinContext(2048))
@judges_deployments
def test_prefix_hit_at_the_end_of_a_turn(served: ServerUnderTest, seed: int) -> None:
    """A chat server may keep a prefix only up to a turn's end. The answers need its keys, its values and its state."""
    start, end = tokenizer.encode(pieces.TURN_START + pieces.TURN_END)
    text = scattered_links(1600, seed, far=True, holding=True)
    text[0], text[1096:1098] = start, (end, start)  # in place of fillers

    turns = [recall_task(text[:length]) for length in (1400, 1400, 1600, 1200)]

    assert_copies_with_prefix_hits(served, *turns, least_hits=1)
