"""The checker, on histories whose right answers are worked out by hand."""

import math
import random
from dataclasses import replace

import pytest

from tests.traffic.histories import DENSE, HYBRID, answered, aspects
from tqconf.canaries import dice
from tqconf.canaries.link_tasks import chain_task
from tqconf.canaries.pieces import THINK, THINK_END
from tqconf.canaries.tasks import copy_task
from tqconf.canaries.tokenizer import encode
from tqconf.canaries.vocabulary import DICE, END_OF_TEXT, POISON, name_of, text_of
from tqconf.servers.api import Counters, Load
from tqconf.traffic.history import Exchange
from tqconf.traffic.schedule import Fields, Request

WORDS = [5001, 5002, 5003, 5004, 5005, 5006]
A, B, C, D, E, F = DICE  # after A, the likeliest are B, C, D and E, with logits of -0.55, -0.81, -1.03 and -1.27


def copying(**fields):
    return Request([20, 5000, *WORDS, 21, 5000], len(WORDS), Fields(**fields))


def throwing(count, **fields):
    return Request([20, A], count, Fields(**fields))


@pytest.mark.parametrize(
    ("tokens", "found"),
    [
        (WORDS, []),
        ([5001, POISON, 5003], ["tokens"]),
        ([5001, 5001, 5001], ["tokens"]),
        ([5001, 5003, 5004], ["stream"]),
        ([5001, 5002, 5003, 5002, 5003], ["stream"]),
        (WORDS[:-1], ["ending"]),
        ([*WORDS, 21], ["ending"]),
    ],
)
def test_each_token_counts(tokens, found):
    assert aspects(answered(copying(), tokens)) == found


def test_a_wrong_spelling_is_a_lost_state():
    task = chain_task(8, 0)

    assert aspects(answered(Request(task.prompt, 8), [*task.answer[:7], task.answer[7] ^ 2])) == ["state"]


@pytest.mark.parametrize(
    ("fields", "tokens", "finish", "made", "found"),
    [
        ({"stop": ["t5003 t5004"]}, WORDS[:2], "stop", 4, []),
        ({"stop": ["t5003 t5004"]}, WORDS[:2], "stop", 6, []),  # the rest of a verify step
        ({"stop": ["t5003 t5004"]}, WORDS[:2], "stop", 3, ["usage"]),
        ({"stop": ["t5003 t5004"]}, WORDS[:2], "length", 4, ["ending"]),
        ({"stop": ["t5003 t5004"]}, WORDS[:3], "stop", 4, ["ending"]),
        ({"stop": ["t5003 t5004"]}, WORDS, "length", 6, ["ending"]),
        ({"stop": ["t5003 t16"]}, WORDS[:2], "stop", 4, ["ending"]),
        ({"stop": ["t5003"], "include_stop_str_in_output": True}, WORDS[:3], "stop", 3, []),
        ({"stop": ["t5003"], "include_stop_str_in_output": True}, WORDS[:2], "stop", 3, ["ending"]),
        ({"stop": ["t5001"], "min_tokens": 4}, WORDS, "length", 6, []),
        ({"stop_token_ids": [5003]}, WORDS[:2], "stop", 3, []),
        ({"stop_token_ids": [5003]}, WORDS[:2], "stop", 4, ["usage"]),
        ({"stop_token_ids": [5003]}, WORDS[:3], "stop", 3, ["ending"]),
    ],
)
def test_endings(fields, tokens, finish, made, found):
    assert aspects(answered(copying(**fields), tokens, finish, made)) == found


@pytest.mark.parametrize(
    ("fields", "right", "wrong", "aspect"),
    [
        ({}, [B, C], [B, D], "sampling"),
        ({"temperature": 1, "top_k": 2}, [C, E], [C, F], "sampling"),
        ({"temperature": 1, "top_p": 0.43}, [C], [D], "sampling"),
        ({"temperature": 1, "min_p": 0.7}, [C], [D], "sampling"),
        ({"logit_bias": {D: 1}}, [D, E], [B, C], "bias"),
        ({"allowed_token_ids": [D, E]}, [D, E], [B, D], "bias"),
        ({"bad_words": [f"t{B} t{C}"]}, [B, D], [B, C], "bias"),
        ({"stop_token_ids": [B], "min_tokens": 2}, [C, D], [C, E], "bias"),
        ({"frequency_penalty": -2}, [B, B], [B, C], "penalties"),
        ({"presence_penalty": 2}, [B, C, D, E, F, A, B], [B, C, D, E, F, A, C], "penalties"),
        ({"repetition_penalty": 0.1}, [A], [B], "penalties"),
        ({"structured_outputs": [[E], [A, F], [A]]}, [E, F], [E, B], "grammar"),
    ],
)
def test_fields_that_change_logits(fields, right, wrong, aspect):
    assert aspects(answered(throwing(len(right), **fields), right)) == []
    assert aspects(answered(throwing(len(wrong), **fields), wrong)) == [aspect]


@pytest.mark.parametrize(("temperature", "found"), [(0.6, []), (1e-3, ["sampling"])])
def test_sampling_that_is_greedy_shows_over_many_throws(temperature, found):
    generator, tokens = random.Random(0), [A]
    for _ in range(100):
        tokens += generator.choices(
            DICE, [math.exp((logit + 0.5) / temperature) for logit in dice.logits_after(tokens[-1])]
        )

    assert aspects(answered(throwing(100, temperature=0.6), tokens[1:])) == found


@pytest.mark.parametrize(("score", "found"), [(-1.18, []), (-1.44, ["logprobs"]), (math.nan, ["logprobs"])])
def test_logprobs(score, found):
    exchange = answered(throwing(1, logprobs=1), [B])
    exchange.choices[0].logprobs = [(name_of(B), score)]

    assert aspects(exchange) == found


def test_only_what_is_too_long_may_be_refused():
    too_long = Request([20] * 16384, 1)

    assert aspects(Exchange(too_long, refusal="400")) == []
    assert aspects(Exchange(copying(), refusal="400"), answered(too_long, [20])) == ["limits", "limits"]


@pytest.mark.parametrize(
    ("salt", "hit", "found"), [(None, 2304, []), (None, 576, ["prefix_hits"]), ("b", 0, []), ("b", 2304, ["salt"])]
)
def test_hit_of_a_repeat(salt, hit, found):
    first = Request(copy_task(3000, 4, 0).prompt, 4)
    second = replace(first, fields=Fields(cache_salt=salt))

    assert aspects(answered(first, counted=Counters()), answered(second, counted=Counters(cached=hit))) == found


@pytest.mark.parametrize(("accepted", "found"), [(28, []), (2, ["drafts"])])
def test_drafts(accepted, found):
    request = Request(copy_task(100, 48, 0).prompt, 48)

    assert aspects(answered(request, counted=Counters(drafted=60, accepted=accepted))) == found


@pytest.mark.parametrize(("after", "found"), [(Load(0, 0.1), []), (Load(0, 0.2), ["idle"]), (Load(1, 0.1), ["idle"])])
def test_only_what_a_schedule_has_left_behind_counts(after, found):
    assert aspects(answered(copying()), load_before=Load(0, 0.1), load_after=after) == found


@pytest.mark.parametrize(("generated", "found"), [(90, []), (4000, ["idle"])])
def test_request_of_a_client_that_has_left_has_to_end(generated, found):
    left = Exchange(replace(throwing(4000), hang_up_after_seconds=0.1))

    assert aspects(left, counted=Counters(generated=generated)) == found


@pytest.mark.parametrize(("accepted", "found"), [(32, []), (20, ["drafts"])])
def test_known_drafts_of_requests_side_by_side(accepted, found):
    """No word's id divides by four, so each of the 12 steps gets all three drafts accepted, but for the last ones."""
    words = list(range(5001, 5200, 4))[:25]
    both = [answered(Request([filler, *words, 21, words[0]], 24)) for filler in (20, 22)]

    assert aspects(*both, profile=replace(HYBRID, known_drafts=True), counted=Counters(36, accepted)) == found


@pytest.mark.parametrize(("hit", "found"), [(9984, []), (0, ["prefix_hits"])])
def test_eviction_takes_the_end_of_a_prompt_first(hit, found):
    long, other = (Request(copy_task(length, 4, 0).prompt, 4) for length in (16000, 10000))
    counted = [Counters(), Counters(), Counters(cached=hit)]

    sent = [answered(request, counted=each) for request, each in zip([long, other, long], counted, strict=True)]

    assert aspects(*sent, profile=DENSE) == found


def thrown(count, generator, **fields):
    """Return an answer that is sampled at the right odds, with these random numbers."""
    tokens = [A]
    for _ in range(count):
        tokens += generator().choices(DICE, [math.exp(logit) for logit in dice.logits_after(tokens[-1])])
    return answered(throwing(count, temperature=1, **fields), tokens[1:])


def test_random_numbers_are_not_used_twice():
    def drawing(number, **fields):
        generator = random.Random(number)
        return thrown(80, lambda: generator, **fields)

    assert aspects(drawing(0), drawing(1), drawing(2, seed=5), drawing(2, seed=5)) == []
    assert aspects(drawing(0), drawing(0)) == ["sampling"]
    assert aspects(drawing(0, seed=1), drawing(0, seed=2)) == ["sampling"]
    assert aspects(thrown(80, lambda: random.Random(0))) == ["sampling"]


@pytest.mark.parametrize(("fields", "finish"), [({}, "stop"), ({"ignore_eos": True}, "length")])
def test_end_of_text(fields, finish):
    request = Request([20, 5000, 5001, END_OF_TEXT, 21, 5000], 2, Fields(**fields))

    found = {reason: aspects(answered(request, [5001], reason, made=2)) for reason in ("stop", "length")}

    assert found == {"stop": ["ending"], "length": ["ending"], finish: []}


@pytest.mark.parametrize(("reason", "found"), [(5003, []), (None, ["ending"]), (5002, ["ending"])])
def test_stop_reason(reason, found):
    exchange = answered(copying(stop_token_ids=[5003, 5005]), WORDS[:2], "stop", 3)
    exchange.choices[0].stop_reasons = [reason]

    assert aspects(exchange) == found


@pytest.mark.parametrize(("billed", "found"), [(64, []), (128, ["usage"])])
def test_a_hit_ends_where_two_prompts_part(billed, found):
    first, second = (answered(Request([*[20] * 127, filler, A], 1), [B], ended=1) for filler in (21, 22))
    second.usage["prompt_tokens_details"] = {"cached_tokens": billed}

    assert aspects(first, second, profile=DENSE) == found


@pytest.mark.parametrize("wrong", [{}, {"generated": 7}, {"prompted": 11}, {"finished": 0}, {"looked_up": 20}])
def test_metrics(wrong):
    counted = replace(Counters(generated=6, prompted=10, looked_up=10, finished=1), **wrong)

    found = aspects(answered(copying()), profile=replace(DENSE, counts_traffic=True), counted=counted)

    assert found == ["metrics"] * len(wrong)


@pytest.mark.parametrize(
    ("policy", "priority", "first_arrivals", "found"),
    [
        ("fcfs", 0, range(2, 10), []),
        ("fcfs", 0, range(30, 38), ["order"]),  # the second is started first
        ("fcfs", 0, [2, 3, *range(30, 36)], ["order"]),  # the first is preempted
        ("priority", -1, [2, 3, *range(30, 36)], []),
        ("priority", -1, range(2, 10), ["order"]),
        (None, 0, range(30, 38), []),
    ],
)
def test_who_is_served_first(policy, priority, first_arrivals, found):
    tokens = [B, C, D, E, F, A, B, C]
    first = answered(throwing(8, stream=True), tokens, started=0, arrivals=list(first_arrivals))
    second = answered(throwing(8, stream=True, priority=priority), tokens, started=1, arrivals=list(range(11, 19)))

    assert aspects(first, second, profile=replace(DENSE, policy=policy)) == found


@pytest.mark.parametrize(
    ("most", "count", "finish", "found"),
    [
        (6, 12, "repetition", []),
        (6, 14, "length", ["ending"]),
        (5, 14, "length", []),
        (5, 12, "repetition", ["ending"]),
    ],
)
def test_a_loop_ends_an_answer(most, count, finish, found):
    request = throwing(14, repetition_detection={"min_pattern_size": 1, "max_pattern_size": most, "min_count": 2})

    assert aspects(answered(request, ([B, C, D, E, F, A] * 3)[:count], finish)) == found


@pytest.mark.parametrize(("others", "found"), [(7, []), (60, ["sampling"])])
def test_odds_of_a_biased_token(others, found):
    tokens = [B] * others + [D] * (200 - others)

    assert aspects(answered(throwing(200, temperature=2, logit_bias={D: 10}), tokens)) == found


@pytest.mark.parametrize(("scored", "found"), [(D, []), (C, ["logprobs"])])
def test_scores_of_chosen_tokens(scored, found):
    exchange = answered(throwing(1, logprobs=1, logprob_token_ids=[D]), [B])
    exchange.choices[0].logprobs = [(name_of(B), -1.18)]
    exchange.choices[0].top_logprobs = [{name_of(scored): {C: -1.44, D: -1.66}[scored]}]

    assert aspects(exchange) == found


@pytest.mark.parametrize(("budget", "found"), [(2, []), (1, ["sampling"]), (3, ["sampling"])])
def test_a_thinking_budget_ends_the_reasoning(budget, found):
    request = Request([20, *encode(THINK), A], 2, Fields(thinking_token_budget=budget))
    exchange = answered(request, [B, *encode(THINK_END)])
    exchange.choices[0].text = text_of(B) + THINK_END

    assert aspects(exchange) == found


def test_long_prompt_that_has_begun_need_not_yield_to_a_more_urgent_one():
    tokens, prompt = [B, C, D, E, F, A, B, C], [*[20] * 9000, A]
    first = answered(Request(prompt, 8, Fields(stream=True, priority=1)), tokens, arrivals=list(range(2, 10)))
    second = answered(Request(prompt, 8, Fields(stream=True)), tokens, started=0.05, arrivals=list(range(11, 19)))

    assert aspects(first, second, profile=replace(DENSE, policy="priority")) == []
