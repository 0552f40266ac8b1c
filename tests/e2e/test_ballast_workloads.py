import pytest

from tests.canaries.test_canaries import logits
from tqconf.canaries import CANARIES
from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.core.errors import Inconclusive
from tqconf.core.gpus import GIB, Gpu
from tqconf.e2e.ballast_workloads import rate_while_all_decode, tasks_after
from tqconf.e2e.built_in import ballast_server, ballast_width
from tqconf.servers.api import Reply
from tqconf.servers.room import Room


def test_tasks_share_their_context_and_the_canary_answers_them():
    tasks = tasks_after(640, 16, seeds=[0, 1])

    assert tasks[0].prompt[:640] == tasks[1].prompt[:640]
    assert tasks[0].prompt[640:] != tasks[1].prompt[640:]
    for task in tasks:
        assert logits(CANARIES["hybrid"], task, preset="4bit_nc").argmax(-1).tolist() == task.answer


def test_drafter_is_wrong_at_the_same_places_in_every_answer():
    tasks = tasks_after(0, 16, seeds=range(40))

    assert len({tuple(task.answer) for task in tasks}) > 8
    assert {tuple(word % WRONG_DRAFT_EVERY == 0 for word in task.answer) for task in tasks} == {
        (False, False, True) * 8 + (False,)
    }


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_rate_leaves_out_the_steps_that_held_another_prompt(tokens_per_step):
    steps = [1 + step / 100 for step in range(9)]
    count = 1 + 8 * tokens_per_step
    replies = [Reply(count=count, arrivals=[0, *steps[:-1]]), Reply(count=count, arrivals=steps)]

    assert rate_while_all_decode(replies) == pytest.approx(2 * tokens_per_step * 100)


def test_requests_that_ran_one_after_another_have_no_rate():
    with pytest.raises(Inconclusive, match="never ran at the same time"):
        rate_while_all_decode([Reply(count=3, arrivals=[0, 1, 2]), Reply(count=3, arrivals=[3, 4, 5])])


@pytest.mark.parametrize(("gib", "width"), [(23.6, 1024), (31.8, 2048), (79.6, 2560)])
def test_ballast_is_as_large_as_the_gpu_allows(gib, width):
    gpu = Gpu(0, "GPU-0", "any", 120, "580", int(gib * GIB), int((gib - 1) * GIB), unified=False)
    server = ballast_server(ballast_width(gpu), "mtp")

    assert server.canary.width == width
    assert Room(gpu, gpu.free_bytes, 64 * GIB).capacity(server.control.recipe) >= 1
