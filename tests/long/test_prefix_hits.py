"""Each repeat's own hit, on a real llama-server."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests import llama
from tests.e2e.test_llama_canary import SMALL, gguf, url  # noqa: F401
from tests.faulty_proxy import losing_the_hit, proxy
from tests.support import Ran, outcomes
from tqconf.e2e.built_in import canary_server
from tqconf.e2e.prefix_hits import assert_repeats_hit
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.servers.remote import RemoteServers, probe

pytestmark = pytest.mark.servers


def ending(address, *, started_by_the_suite=False):
    spec = probe(address, None, 60, may_crash=True)
    source = RemoteServers(60)
    if started_by_the_suite:
        client = source.get(spec)
        spec = replace(spec, source=canary_server("dense", "4bit_nc", 400).source)
        source = SimpleNamespace(get=lambda spec: client)
    try:
        assert_repeats_hit(ServerUnderTest(source, spec), length=201, seed=random.random())
    except Violation as violation:
        return violation.symptom
    except Inconclusive:
        return "inconclusive"
    return "passed"


def changing_the_count(change):
    def change_event(event):
        if "timings" in event:
            event["timings"]["cache_n"] = change(event["timings"]["cache_n"])

    return change_event


def test_lost_hit_of_the_second_send_fails_the_run(url, tmp_path):  # noqa: F811
    with proxy(url, change_request=losing_the_hit(lambda send: send == 2)) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", "--tq-may-crash", "suites/e2e", "-k", "prefix_cache")

    assert ran.status == 1, ran.output
    assert "second send" in ran.output


@pytest.mark.parametrize(
    ("planted", "running", "started"),
    [
        ({}, "passed", "passed"),
        ({"change_request": losing_the_hit(lambda send: send == 3)}, "prefix-hit-lost", "prefix-hit-lost"),
        ({"change_event": changing_the_count(lambda hit: hit // 2)}, "prefix-hit-lost", "prefix-hit-lost"),
        ({"change_request": losing_the_hit(bool)}, "inconclusive", "prefix-hit-lost"),  # its cache may be off, or full
    ],
    ids=["right", "third send", "half", "never"],
)
def test_shortfall_that_comes_back_for_each_prompt_fails(url, planted, running, started):  # noqa: F811
    with proxy(url, **planted) as address:
        assert (ending(address), ending(address, started_by_the_suite=True)) == (running, started)


def test_other_clients_neither_blame_a_server_nor_clear_it(url):  # noqa: F811
    evictions, others_hits = itertools.cycle([False, True, True, False, True, False]), itertools.count(150)
    with proxy(url, change_request=losing_the_hit(lambda send: send > 1 and next(evictions))) as evicting:
        assert ending(evicting) == "passed"
    counting = changing_the_count(lambda hit: hit + next(others_hits))
    with proxy(url, change_request=losing_the_hit(bool), change_event=counting) as shared:
        assert ending(shared) == "inconclusive"


def test_slots_that_take_turns_are_not_blamed(gguf, tmp_path):  # noqa: F811
    """Like two replicas behind one address, they give the second send no hit and the third a whole one."""
    with llama.running(gguf, f"{SMALL} -np 2 -sps 0 -cram 0", tmp_path) as address:
        assert ending(address) == "passed"


@pytest.mark.parametrize("flags", ["", llama.MTP], ids=["plain", "mtp"])
def test_checkpoints_of_a_hybrid_are_enough(tmp_path, flags):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 1024 {flags}", "hybrid-canary")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "suites/e2e", "-k", "each_repeat")

    assert outcomes(ran.report) == {"passed"}, ran.output
