"""The hybrid canary follows the rule of links.py, and whatever is lost between two steps gets its name."""

import pytest
import torch

from tests.canaries import state_faults as faults
from tests.canaries.test_canaries import logits, margin, model
from tqconf.canaries import CANARIES, Canary, dice
from tqconf.canaries.link_tasks import chain_task, idle_task, recall_task, scattered_links
from tqconf.canaries.tasks import Task
from tqconf.canaries.vocabulary import DICE, canary_named_in
from tqconf.e2e.lost_state import what_was_lost

HYBRID = CANARIES["hybrid"]
CHAIN = chain_task(30, 0, and_back=True)


@torch.no_grad()
def decoded(task, fault):
    """Decode up to the first wrong token."""
    tokens, cache, said = task.prompt, None, []
    while said != task.answer and said == task.answer[: len(said)]:
        step = model(HYBRID)(torch.tensor([tokens]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        fault(cache := step.past_key_values)
        said += (tokens := [int(step.logits.argmax())])
    return said


@pytest.mark.parametrize(("kind", "preset"), [("hybrid", "k8v4"), ("hybrid", "3bit_nc"), ("nemotron-h", "3bit_nc")])
def test_right_by_a_wide_margin(kind, preset):
    texts = [scattered_links(400, 0, far=True), scattered_links(300, 0, far=False, holding=True)]
    tasks = [chain_task(60, 0, and_back=True), *map(recall_task, texts), idle_task(1), idle_task(3)]

    assert min(margin(CANARIES[kind], task, preset=preset) for task in tasks) > 3


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (lambda cache: None, None),
        (faults.forget_the_recurrent_state, "recurrent-state-lost"),
        (faults.forget_the_window, "convolution-window-lost"),
        (faults.lose_the_prompt, "prompt-slots-lost"),
        (faults.lose_the_second_layer, "second-layer-lost"),
        (faults.losing_slots_after(CHAIN.prompt), "decoded-slots-lost"),
    ],
)
def test_what_was_lost_between_steps_is_named(fault, symptom):
    said = decoded(CHAIN, fault)

    assert (said == CHAIN.answer) == (symptom is None)
    assert symptom is None or what_was_lost(CHAIN, said)[0] == symptom


def test_wrong_output_at_one_inner_position_is_named():
    task = recall_task(scattered_links(200, 0, far=True))
    blind = 16 * 9 + 1

    said = logits(HYBRID, task, visible=lambda seen, query, key: seen & ((query != blind) | (key == blind))).argmax(1)

    symptom, sentence = what_was_lost(task, said.tolist())
    assert (symptom, f"position {blind} of the prompt" in sentence) == ("inner-output-lost", True)


@pytest.mark.parametrize("canary", CANARIES.values(), ids=CANARIES)
def test_dice_have_their_odds(canary):
    found = logits(canary, Task(list(DICE), [0]), preset="3bit_nc")[0]

    odds = (found / dice.TEMPERATURE).softmax(0)[list(DICE)].roll(1)  # the prompt ends on the last face
    assert odds.tolist() == pytest.approx(dice.ODDS, abs=0.003)


@pytest.mark.parametrize("temperature", [dice.TEMPERATURE, 1])
def test_top_p_keeps_the_same_throws_before_and_after_the_temperature(temperature):
    odds = torch.tensor(sorted(dice.ODDS, reverse=True)) ** (dice.TEMPERATURE / temperature)

    mass = (odds / odds.sum()).cumsum(0)
    assert mass[2] + 0.02 < dice.TOP_P < mass[3] - 0.02


def test_first_releases_canary_is_recognised_and_gets_no_links():
    old = canary_named_in("<hybrid-canary-8x2>")

    assert (old, old.has_links, old.has_dice) == (Canary("hybrid", 8, 2, version=1), False, False)
    assert canary_named_in(f"<{HYBRID.name}>") == HYBRID
