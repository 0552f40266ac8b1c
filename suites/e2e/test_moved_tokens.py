"""llama-server copies cached tokens to the host and to files, and moves them, which turns their quantized keys."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tqconf.canaries.link_tasks import held_latch_task
from tqconf.canaries.tasks import Task, circle_task, copy_task, moving_tasks
from tqconf.e2e.copying import assert_copies
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import note
from tqconf.plugin.markers import needs, requirement
from tqconf.servers.api import Reply, Server
from tqconf.servers.client import Client
from tqconf.servers.engines.llama import LlamaServer
from tqconf.spec.needs import Need

pytestmark = needs(Need.SLOTS, Need.CANARY, Need.MAY_CRASH)


def task_to_save(served: ServerUnderTest, length: int, seed: object) -> Task:
    """Return a task whose answer needs all that is saved of its prompt, which for a hybrid includes its state."""
    return held_latch_task(length, 16, seed) if served.canary.has_links else copy_task(length, 16, seed)


def assert_copies_from_cache(
    served: ServerUnderTest, task: Task, before: Callable[[Client], object], slot: int = -1
) -> None:
    """`before` leaves most of the task's prompt somewhere in the server. Slot -1 is the server's choice."""
    if not served.settings.caches_prefixes:
        raise NotApplicable("the server's prompt cache is off")
    hits = []

    def send(server: Server, tasks: Sequence[Task]) -> list[Reply]:
        assert isinstance(server, Client)
        before(server)
        start = server.counters()
        reply = server.generate(tasks[0].prompt, len(tasks[0].answer), cached=True, id_slot=slot)
        hits.append(server.counted_since(start).cached)
        return [reply]

    assert_copies(served, task, send=send)
    note("tokens found in the cache", hits[0])
    if hits[0] < len(task.prompt) // 4:
        raise Inconclusive("the server computed the prompt anew, so nothing about its cache was shown")


@contextmanager
def moving(served: ServerUnderTest) -> Iterator[None]:
    """A server that dies here leaves no word in its log, so the failure says what it was doing."""
    if served.canary.family.is_recurrent:
        raise NotApplicable("llama-server moves no tokens of a model with a recurrent state, whatever its flags say")
    served.http_client().generate(copy_task(12, 4, "alive").prompt, 4)
    try:
        yield
    except Violation as violation:
        if violation.symptom != "crash":
            raise
        message = f"while moving tokens in a cache of {served.settings.cache}, {violation.message}"
        raise replace(violation, symptom="crash-on-move", message=message) from None


@requirement("E2E-21")
def test_prompt_comes_back_from_the_host(served: ServerUnderTest, seed: int) -> None:
    """Other prompts take every slot in between."""
    source = served.spec.source
    if not isinstance(source, str) and "0" in (source.flags.value("--cache-ram"), source.flags.value("-cram")):
        raise NotApplicable("the server keeps no prompts on the host")
    length = min(served.context_length() // 4, 300)
    slots = LlamaServer.slot_count(served.http_client().transport)
    task, *others = (task_to_save(served, length, (seed, "host", i)) for i in range(1 + slots))

    def before(client: Client) -> None:
        for one in (task, *others):
            client.generate(one.prompt, 1, cached=True)

    assert_copies_from_cache(served, task, before)


@requirement("E2E-21")
@needs(Need.SLOT_FILES)
def test_prompt_comes_back_from_a_file(served: ServerUnderTest, seed: int) -> None:
    """The prompt's last token is not saved: the server has to compute one, and cannot take a recurrent state back."""
    if served.canary.kind == "gemma4" and "--swa-full" not in served.spec.recipe.flags:
        raise NotApplicable("without --swa-full, llama-server computes a restored prompt anew if a layer has a window")
    task, other = (task_to_save(served, min(served.context_length() // 2, 300), (seed, "file", i)) for i in range(2))

    def before(client: Client) -> None:
        client.generate(task.prompt[:-1], 1, id_slot=0)
        LlamaServer.first_slot(client.transport, "save")
        client.generate(other.prompt, 1, id_slot=0)
        LlamaServer.first_slot(client.transport, "restore")

    assert_copies_from_cache(served, task, before, slot=0)


@requirement("E2E-21")
@needs(Need.CACHE_REUSE)
@pytest.mark.parametrize("answer", ["moved", "new"])
def test_tokens_move_up_when_a_prompt_loses_its_middle(served: ServerUnderTest, seed: int, answer: str) -> None:
    """The answer lies in the tokens that were moved, or in new ones that take their old positions."""
    first, tasks = moving_tasks(min(served.context_length() - 32, 1024) // 2, (seed, answer))

    with moving(served):
        assert_copies_from_cache(served, tasks[answer], lambda client: client.generate(first, 1, id_slot=0), slot=0)


@requirement("E2E-21")
@needs(Need.CONTEXT_SHIFT)
def test_answer_outgrows_the_context(served: ServerUnderTest, seed: int) -> None:
    """The server drops the older half of the context, and moves the rest to its start."""
    with moving(served):
        assert_copies(served, circle_task(served.context_length() - 16, 96, seed))
