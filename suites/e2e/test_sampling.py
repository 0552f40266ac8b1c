"""Sampling as users do it: at temperature 0.6 with top-p, and with whatever speculation the server has."""

import math
from functools import partial

from tqconf.canaries import dice
from tqconf.canaries.link_tasks import chain_task
from tqconf.canaries.tasks import hop_task, longest_prompt
from tqconf.canaries.vocabulary import DICE
from tqconf.e2e.copying import assert_copies, one_by_one
from tqconf.e2e.server_under_test import ServerUnderTest, passing
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.outcomes.measurements import assert_at_most, assert_within
from tqconf.plugin.markers import judges_deployments, needs, requirement
from tqconf.spec.needs import Need

pytestmark = needs(Need.CANARY, Need.HTTP_SERVER)
THROWS = 1500
# Four shares, each within five standard errors: a correct server fails about once in 400,000 runs.
DEVIATIONS = 5
ROUNDING = 0.005  # of a share, by logits in bfloat16


@requirement("E2E-24")
@judges_deployments
def test_sampled_answer_is_right(served: ServerUnderTest, seed: int) -> None:
    """The right token has more than 99% of the mass, so top-p leaves no other. Both tasks get drafts rejected."""
    tasks = [hop_task(min(600, longest_prompt(served.context_length())), (seed, "sampled"), stride=32)]
    if served.canary.has_links:
        tasks.append(chain_task(min(128, served.context_length() // 4), (seed, "sampled")))

    assert_copies(served, *tasks)
    assert_copies(served, *tasks, send=one_by_one(temperature=0.6, top_p=0.95, seed=None))


def assert_throws_match_the_odds(served: ServerUnderTest, seed: int) -> None:
    """Throw the dice in several requests. Every other one has a seed, which takes another way through a sampler."""
    count = min(250, served.context_length() // 2)
    throws: list[int] = []
    for request in range(math.ceil(THROWS / count)):
        options = {
            "temperature": dice.TEMPERATURE,
            "top_p": dice.TOP_P,
            "seed": None if request % 2 else seed + request,
        }
        said = served.connect().generate(DICE, count, **options).tokens  # type: ignore[arg-type]
        assert_at_most("tokens that are no dice", sum(token not in DICE for token in said), 0, "wrong-tokens")
        throws += dice.throws_in([DICE[-1], *said])
    if len(throws) < THROWS // 2:
        raise Inconclusive(f"the server gave only {len(throws)} of the {THROWS} tokens that were asked for")
    for throw, odds in enumerate(dice.SAMPLED_ODDS):
        margin = DEVIATIONS * math.sqrt(odds * (1 - odds) / len(throws)) + ROUNDING if odds else 0
        assert_within(f"share of throws of {throw}", throws.count(throw) / len(throws), odds, margin, "wrong-odds")


@requirement("E2E-24")
@needs(Need.DICE)
def test_sampled_frequencies_match_the_odds(served: ServerUnderTest, seed: int) -> None:

    check = partial(assert_throws_match_the_odds, seed=seed)
    try:
        check(served)
    except Violation as failure:
        raise blame_by_control(failure, control_passes=served.ask_control(passing(check))) from None
