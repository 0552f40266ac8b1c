import math
from types import SimpleNamespace

import pytest

from tests import llama
from tests.canaries.test_canaries import logits
from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary
from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.e2e.built_in import ballast_server, ballast_width
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpus import GIB, Gpu
from tqconf.outcomes.errors import Inconclusive
from tqconf.servers.api import Counters, Reply, ServerInfo
from tqconf.servers.client import Client
from tqconf.servers.engines.llama import LlamaServer
from tqconf.servers.engines.vllm import VLLM
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.transport import Transport
from tqconf.speed.ballast_workloads import (
    CONTINUATION_TOKENS,
    DEPTHS,
    Continuation,
    DecodingAtDepth,
    WholePrompt,
    rate_while_all_decode,
    tasks_after,
)


def test_tasks_share_their_context_and_the_canary_answers_them():
    tasks = tasks_after(832, 16, seeds=[0, 1])

    assert tasks[0].prompt[:832] == tasks[1].prompt[:832]
    assert tasks[0].prompt[832:] != tasks[1].prompt[832:]
    for task in tasks:
        assert logits(CANARIES["hybrid"], task, preset="4bit_nc").argmax(-1).tolist() == task.answer


def test_drafter_is_wrong_at_the_same_places_in_every_answer():
    tasks = tasks_after(0, 16, seeds=range(40))

    assert len({tuple(task.answer) for task in tasks}) > 8
    assert {tuple(word % WRONG_DRAFT_EVERY == 0 for word in task.answer) for task in tasks} == {
        (False, False, True) * 16 + (False,)
    }


def reply_of(tokens_by_arrival):
    return Reply(pieces=[" t9" * count for count in tokens_by_arrival.values()], arrivals=list(tokens_by_arrival))


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_rate_leaves_out_the_steps_that_held_another_prompt(tokens_per_step):
    steps = {1 + step / 100: tokens_per_step for step in range(9)}

    assert rate_while_all_decode([reply_of({0: 1} | steps), reply_of(steps)]) == pytest.approx(200 * tokens_per_step)


def test_tokens_that_came_in_one_piece_while_another_prompt_was_read_do_not_raise_the_rate():
    steps = {1 + step / 100: 1 for step in range(9)}

    assert rate_while_all_decode([reply_of({0: 1, 0.5: 20} | steps), reply_of(steps)]) == pytest.approx(200)


def test_requests_that_ran_one_after_another_have_no_rate():
    assert rate_while_all_decode([reply_of({0: 1, 1: 1, 2: 1}), reply_of({3: 1, 4: 1, 5: 1})]) is None


def served_by(client):
    return ServerUnderTest(SimpleNamespace(get=lambda spec: client), ballast_server(1024))


class RecomputingServer(Client):
    """It computes 1,000 tokens a second, and gives up so many blocks of each prefix hit."""

    def __init__(self, block, lost_blocks):
        super().__init__(Transport("http://127.0.0.1", 1), [])
        self.known_info = ServerInfo("ballast", block_tokens=block)
        self._block, self._lost_blocks, self._counters = block, lost_blocks, Counters()

    def counters(self):
        return self._counters

    def generate(self, prompt, count, cached):
        hit = (math.ceil(DEPTHS["100K"] / self._block) - self._lost_blocks) * self._block
        self._counters += Counters(cached=hit)
        answer = prompt[prompt.index(prompt[-1]) + 1 :][:count]
        return Reply("".join(f" t{token}" for token in answer), count, first_seconds=(len(prompt) - hit) / 1000)


@pytest.mark.parametrize(("block", "lost_blocks"), [(3072, 0), (3136, 1), (832, 1)], ids=["plain", "mtp", "control"])
def test_block_that_mtp_computes_again_does_not_slow_a_continuation(block, lost_blocks):
    """The sizes are those that vLLM 0.35.0 chooses for this canary."""
    timed = Continuation().run(served_by(RecomputingServer(block, lost_blocks)), 0, [0])

    assert timed.rate == pytest.approx(1000)


def test_server_that_loses_more_of_a_hit_is_slower():
    assert Continuation().run(served_by(RecomputingServer(3136, lost_blocks=5)), 0, [0]).rate < 300


@pytest.mark.parametrize("workload", [Continuation(), DecodingAtDepth("100K", 1)], ids=str)
def test_server_that_loses_most_of_a_hit_is_not_timed(workload):
    with pytest.raises(Inconclusive, match="the prefix cache has no hit"):
        workload.run(served_by(RecomputingServer(3136, lost_blocks=20)), 0, [0])


def test_real_server_answers_each_workload_and_computes_only_a_continuations_new_tokens(monkeypatch, tmp_path):
    monkeypatch.setitem(DEPTHS, "32K", 900)
    monkeypatch.setitem(DEPTHS, "100K", 1000)
    model = cached_canary(CANARIES["dense"], gguf=True) / GGUF

    with llama.running(model, f"{llama.QUANTIZED} -c 4096 -np 1", tmp_path) as url:
        served = served_by(Client(Transport(url, 120), [LlamaServer()]))
        workloads = [DecodingAtDepth("shallow", 1), DecodingAtDepth("100K", 1), WholePrompt(), Continuation()]
        *_, continued = runs = [workload.run(served, 4096, [0]) for workload in workloads]

    assert [run.prompt_tokens for run in runs] == [976, 1160, 900, 3048]
    assert continued.rate * continued.first_seconds == pytest.approx(CONTINUATION_TOKENS)


@pytest.mark.parametrize(("gib", "width"), [(23.6, 1024), (31.8, 2048), (79.6, 2560)])
def test_ballast_is_as_large_as_the_gpu_allows(gib, width):
    gpu = Gpu(0, "GPU-0", "any", 120, "580", int(gib * GIB), int((gib - 1) * GIB), unified=False)
    server = ballast_server(ballast_width(gpu), "mtp")

    assert server.canary.width == width
    room = MemoryBudget(gpu, gpu.free_bytes, 64 * GIB)
    assert min(room.capacity(server.recipe), room.capacity(server.control.recipe)) >= 1


@pytest.mark.parametrize(("width", "tested_gib", "control_gib"), [(2560, 25.6, 26.9), (1024, 13.7, 15.7)])
def test_estimates_cover_what_the_servers_held_on_an_h200_after_100k(width, tested_gib, control_gib):
    server = ballast_server(width)

    assert VLLM.canary_bytes(server.recipe) >= tested_gib * GIB
    assert VLLM.canary_bytes(server.control.recipe) >= control_gib * GIB
