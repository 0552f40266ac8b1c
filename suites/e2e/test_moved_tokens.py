"""llama-server copies cached tokens to the host and to files, and moves them, which turns their quantized keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tqconf.canaries.tasks import Task, circle_task, copy_task, moving_tasks
from tqconf.catalog import requirement
from tqconf.checks.copying import assert_copies
from tqconf.checks.limits import note
from tqconf.outcomes import Refused, Violation
from tqconf.serving.api import Reply, Server
from tqconf.serving.client import Client
from tqconf.serving.served import Served

needs = pytest.mark.needs
pytestmark = [needs("canary"), needs("llama"), needs("consent")]


def assert_copies_from_cache(served: Served, task: Task, before: Callable[[Client], object], slot: int = -1) -> None:
    """`before` leaves most of the task's prompt somewhere in the server. Slot -1 is the server's choice."""
    hits = []

    def play(server: Server) -> list[Reply]:
        assert isinstance(server, Client)
        before(server)
        start = server.counters().cached
        reply = server.generate(task.prompt, len(task.answer), cached=True, id_slot=slot)
        hits.append(server.counters().cached - start)
        return [reply]

    assert_copies(served, task, play=play)
    note("tokens found in the cache", hits[0])
    if hits[0] < len(task.prompt) // 4:
        raise Refused("the server computed the prompt anew, so nothing about its cache was shown")


@contextmanager
def moving(served: Served) -> Iterator[None]:
    """A server that dies here leaves no word in its log, so the failure says what it was doing."""
    served.client.generate(copy_task(12, 4, "alive").prompt, 4)
    try:
        yield
    except Violation as violation:
        if violation.symptom != "crash":
            raise
        message = f"while moving tokens in a cache of {served.setup.cache}, {violation.message}"
        raise replace(violation, symptom="crash-on-move", message=message) from None


@requirement("E2E-21")
def test_prompt_comes_back_from_the_host(served: Served, seed: int) -> None:
    """Other prompts take every slot in between."""
    length = min(served.context // 4, 300)
    task, *others = (copy_task(length, 16, (seed, "host", i)) for i in range(1 + served.client.slots))

    def before(client: Client) -> None:
        for one in (task, *others):
            client.generate(one.prompt, 1, cached=True)

    assert_copies_from_cache(served, task, before)


@requirement("E2E-21")
@needs("slot-files")
def test_prompt_comes_back_from_a_file(served: Served, seed: int) -> None:
    task, other = (copy_task(min(served.context // 2, 300), 16, (seed, "file", i)) for i in range(2))

    def before(client: Client) -> None:
        client.generate(task.prompt, 1, id_slot=0)
        client.first_slot("save")
        client.generate(other.prompt, 1, id_slot=0)
        client.first_slot("restore")

    assert_copies_from_cache(served, task, before, slot=0)


@requirement("E2E-21")
@needs("cache-reuse")
@pytest.mark.parametrize("answer", ["moved", "new"])
def test_tokens_move_up_when_a_prompt_loses_its_middle(served: Served, seed: int, answer: str) -> None:
    """The answer lies in the tokens that were moved, or in new ones that take their old positions."""
    first, tasks = moving_tasks(min(served.context - 32, 1024) // 2, (seed, answer))

    with moving(served):
        assert_copies_from_cache(served, tasks[answer], lambda client: client.generate(first, 1, id_slot=0), slot=0)


@requirement("E2E-21")
@needs("context-shift")
def test_answer_outgrows_the_context(served: Served, seed: int) -> None:
    """The server drops the older half of the context, and moves the rest to its start."""
    with moving(served):
        assert_copies(served, circle_task(served.context - 16, 96, seed))
