"""Generating, shrinking and saving schedules."""

import json
from dataclasses import replace

import pytest

from tests.support import tqconf
from tests.traffic.histories import DENSE, HYBRID, SMALL
from tqconf.canaries.rule import continuation
from tqconf.canaries.vocabulary import DICE, END_OF_TEXT
from tqconf.traffic import generate, pressure, styles
from tqconf.traffic.schedule import Fields, Request, SavedFailure, Schedule
from tqconf.traffic.shrink import OutOfTime, shrink

CASE = "suites/e2e/test_traffic.py::test_answers_under_traffic[server=given-aspect=tokens]"
TWENTY = Schedule([[Request([20 + number], 1)] for number in range(20)], clients=4)


def schedules(profile, seed):
    mixed = [generate.mixed(profile, seed, chosen) for chosen in (styles.MIXED, styles.HANGING_UP)]
    kinds = [generate.reusing, generate.long_prompts, generate.drafting, generate.short_prompts, generate.sharing]
    kinds += [generate.edges, generate.seeded, generate.sampling, generate.taking_over, generate.bursts]
    kinds += [generate.near_misses, generate.alone, *[pressure.flooding] * profile.can_run_short]
    kinds += [
        pressure.brimming,
        pressure.outranked,
        pressure.churning,
        lambda profile, seed: pressure.queueing(profile),
    ] * profile.can_run_short
    crowds = [pressure.crowded(profile, seed, style) for style in styles.PREEMPTED if profile.can_run_short]
    return [*mixed, *crowds, *(kind(profile, seed) for kind in kinds)]


@pytest.mark.parametrize(
    "profile", [HYBRID, DENSE, SMALL, replace(HYBRID, is_fast=True), replace(SMALL, cache_tokens=1024, context=1024)]
)
def test_every_request_fits_and_has_a_known_answer(profile):
    for schedule in schedules(profile, seed=3):
        for request in schedule.varied(7).requests:
            assert request.fields.min_tokens <= request.max_tokens
            if len(request.context) < profile.context:
                assert len(request.context) + request.max_tokens <= profile.longest
                answer = continuation(request.context, request.max_tokens)
                assert request.context[-1] in DICE or len(answer) == request.max_tokens or answer[-1] == END_OF_TEXT


def test_a_seed_brings_its_traffic_back_and_every_field_is_sent():
    profile = replace(DENSE, is_fast=True, chunk=256, context=2048)
    drawn = schedules(profile, seed=1)

    assert drawn == schedules(profile, seed=1) != schedules(profile, seed=2)
    sent = {name for one in drawn for request in one.requests for name in request.fields.given()}
    assert sent == set(vars(Fields()))


def test_a_server_gets_only_the_fields_that_it_takes():
    drawn = schedules(replace(SMALL, fields=frozenset({"stream", "stop"})), seed=0)

    assert {name for one in drawn for request in one.requests for name in request.fields.given()} == {"stream", "stop"}


def test_shrinks_to_the_requests_that_fail_together():
    def fails(schedule):
        return {23, 31, 32} <= {request.prompt[0] for request in schedule.requests}

    assert [request.prompt for request in shrink(TWENTY, [], fails).requests] == [[23], [31], [32]]


def test_one_failure_by_luck_shrinks_nothing_and_running_out_of_time_loses_nothing():
    answers = iter([True, False, False, True, True])

    def fails(schedule):
        if (answer := next(answers, None)) is None:
            raise OutOfTime
        return answer

    assert len(shrink(TWENTY, [], fails).requests) == 15


def test_saved_failure_is_read_back_whole(tmp_path):
    saved = SavedFailure(CASE, 'it says "no"', generate.mixed(SMALL, 0, styles.MIXED + styles.HANGING_UP))
    saved.write(tmp_path / "saved.json")

    assert SavedFailure.read(tmp_path / "saved.json") == saved


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ({"prompt": [20], "max_tokens": 1, "fields": {"topk": 2}}, "fields.topk"),
        ({"prompt": [], "max_tokens": 1}, "prompt"),
        ({"prompt": [-1], "max_tokens": 1}, "prompt.0"),
    ],
)
def test_repro_names_what_is_wrong_with_a_file(tmp_path, request_, said):
    content = {"case": CASE, "found": "", "schedule": {"sessions": [[request_]]}}
    (tmp_path / "saved.json").write_text(json.dumps(content))

    done = tqconf("repro", tmp_path / "saved.json")

    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
