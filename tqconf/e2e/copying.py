"""Check that a served canary copies its prompt, and find out how it fails if it does not."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from tqconf.canaries.tasks import Task
from tqconf.canaries.vocabulary import POISON
from tqconf.e2e.lost_state import what_was_lost, without_spelling
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.blame import NOT_TURBOQUANT, blame_by_control
from tqconf.outcomes.errors import HarnessError, Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import assert_at_least, note
from tqconf.servers.api import Counters, Reply, Server
from tqconf.servers.client import Client
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.needs import Need

BATCH_TRIES = 3
LEAST_SHARED_STEPS = 3  # fewer may only be the last steps of one request, read late
NEVER_TOGETHER = "the requests never ran at the same time: does the server, or a proxy, take one at a time?"
STUCK_TOKENS = 64  # of an answer: enough to tell whether another server gets stuck too
Send = Callable[[Server, Sequence[Task]], Iterable[Reply]]  # sends tasks to a server, in some way
# Servers that speculation was shown to make repeat one token, and for which showing that again would cost three boots.
_known_to_be_stuck: set[ServerSpec] = set()


def one_by_one(**options: Any) -> Send:
    """Send each task when the reply to the one before has been checked, with these options of `generate`."""
    return lambda server, tasks: (server.generate(task.prompt, len(task.answer), **options) for task in tasks)


def joining(server: Server, tasks: Sequence[Task]) -> list[Reply]:
    """Send the first task, and once it is decoding the others, three at a time."""
    decoding = Event()
    pool = ThreadPoolExecutor(4)
    first = pool.submit(server.generate, tasks[0].prompt, len(tasks[0].answer), on_first=decoding.set)
    first.add_done_callback(lambda _: decoding.set())
    decoding.wait()
    others = [pool.submit(server.generate, task.prompt, len(task.answer)) for task in tasks[1:]]
    pool.shutdown(wait=False)  # an interrupt must not wait for a server that hangs
    return [future.result() for future in (first, *others)]


def right_tokens(task: Task, reply: Reply) -> int:
    """Count the reply's right tokens, less any that it has too many."""
    tokens = reply.tokens
    right = sum(got == wanted for got, wanted in zip(tokens, task.answer, strict=False))
    return right - max(len(tokens) - len(task.answer), 0)


def all_right(tasks: Sequence[Task], replies: Iterable[Reply]) -> bool:
    return all(reply.tokens == task.answer for task, reply in zip(tasks, replies, strict=True))


def _is_stuck(task: Task, reply: Reply) -> bool:
    """Tell whether the reply only repeats itself, as a canary does with no context. Its first token is prefill's."""
    if len(task.answer) == 1:
        return False
    return len(set(without_spelling(reply.tokens[1:]))) <= min(2, len(set(without_spelling(task.answer))) - 1)


def _copies(tasks: Sequence[Task], send: Send, server: Server) -> bool:
    """Tell whether the server gets the tasks right. A batch is sent again, since its requests meet by chance."""
    return all(all_right(tasks, send(server, tasks)) for _ in range(BATCH_TRIES if send is joining else 1))


def _copies_there(served: ServerUnderTest, spec: ServerSpec, copies: Callable[[Server], bool]) -> bool:
    """Tell whether another server copies. Trouble with that one must not hide the first one's wrong reply."""
    with suppress(HarnessError, Violation):
        return copies(served.source.get(spec))
    return False


def _diagnose(
    served: ServerUnderTest, miss: Violation, task: Task, reply: Reply, copies: Callable[[Server], bool]
) -> Exception:
    """Name the symptom of a wrong reply, from what it is and from whether servers that differ in one thing copy."""

    def seen_as(symptom: str, hint: str) -> Violation:
        return replace(miss, symptom=symptom, message=f"{miss.message}; {hint}")

    tokens = reply.tokens
    cut_short = tokens and tokens == task.answer[: len(tokens)] and reply.count == len(task.answer)
    engine = served.spec.engine
    if cut_short and served.settings.speculation and engine and "last-step-lost" in engine.own_symptoms:
        return seen_as("last-step-lost", "they are all that came, though the server counts the whole answer")
    if tokens and tokens == task.answer[: len(tokens)] and Need.KNOWN_CONTEXT not in served.spec.meets:
        return Inconclusive(f"{miss}; the answer is right as far as it goes, and the server does not tell its context")
    if served.spec.is_control and isinstance(served.spec.source, str):
        return Inconclusive(f"the server of --tq-control is wrong, so it cannot be compared with: {miss}")

    stuck = _is_stuck(task, reply)
    stuck_after_prefill = stuck and tokens[:1] == task.answer[:1]
    if stuck_after_prefill and served.spec in _known_to_be_stuck:
        return seen_as("stuck-under-speculation", "it repeats one token, as in an earlier case")
    lost = what_was_lost(task, tokens)
    control_copies = served.ask_control(lambda control: copies(control.connect()))
    if control_copies is False:
        return blame_by_control(seen_as(*lost) if lost else miss, control_passes=False)
    others = "; an unquantized cache gets it right" if control_copies else ""
    if POISON in tokens:
        return seen_as("reads-stale-slot", f"it answers with what an earlier request left in the cache{others}")
    if (plain := served.spec.without_speculation()) and _copies_there(served, plain, copies):
        if stuck_after_prefill:
            if not served.source.fit_together(served.spec, served.spec.control, plain):
                _known_to_be_stuck.add(served.spec)
            return seen_as("stuck-under-speculation", f"it repeats one token, but not without speculation{others}")
        others += "; it is right without speculation"
    if stuck:
        return seen_as("loop", f"it repeats one token{others}")
    symptom, hint = lost or ("wrong-tokens", f"after a prompt of {len(task.prompt)} tokens")
    return seen_as(symptom, hint + others)


def assert_copies(served: ServerUnderTest, *tasks: Task, send: Send | None = None) -> Sequence[Reply]:
    """Send the tasks, by default one by one, check that every token is right, and return the replies."""
    send = send or one_by_one()
    replies = []
    for task, reply in zip(tasks, send(served.connect(), tasks), strict=True):
        try:
            assert_at_least("right tokens", right_tokens(task, reply), len(task.answer))
        except Violation as miss:
            # A fault that strikes now and then needs the whole of the tasks to show on another server.
            stuck_alone = send is not joining and _is_stuck(task, reply)
            again = [Task(one.prompt, one.answer[:STUCK_TOKENS]) for one in tasks] if stuck_alone else tasks
            raise _diagnose(served, miss, task, reply, partial(_copies, again, send)) from None
        replies.append(reply)
    return replies


def require_prefix_cache(served: ServerUnderTest) -> None:
    if not (served.settings.caches_prefixes and served.connect().info().caches_prefixes):
        raise NotApplicable("the server's prefix cache is off")


def assert_copies_with_prefix_hits(served: ServerUnderTest, *tasks: Task, least_hits: int) -> None:
    """Check tasks that share prefixes, and that one of them found this many of its tokens in the prefix cache."""
    counted = []

    def counting(server: Server, tasks: Sequence[Task]) -> Iterator[Reply]:
        assert isinstance(server, Client)
        for task in tasks:
            before = server.counters() or Counters()
            yield server.generate(task.prompt, len(task.answer), cached=True)
            counted.append((server.counters() or before) - before)

    assert_copies(served, *tasks, send=counting)
    require_prefix_cache(served)
    served.http_client().counted_since(None)  # says so if the server has no counters
    hits = [one.cached for one in counted]
    note("tokens found in the prefix cache", " ".join(map(str, hits)))
    if not any(least_hits <= hit <= len(task.prompt) for task, hit in zip(tasks, hits, strict=True)):
        raise Inconclusive("the server's prefix cache had no hit, so nothing about it was shown")


def shared_a_batch(replies: Sequence[Reply]) -> bool:
    """Tell whether another request got a token while the first still had several steps to go."""
    first, *others = replies
    return any(sum(arrival > other.arrivals[0] for arrival in first.arrivals) >= LEAST_SHARED_STEPS for other in others)


def require_batches(served: ServerUnderTest) -> None:
    if not (served.settings.batches and served.connect().info().slots != 1):
        raise NotApplicable("the server takes one request at a time")


def assert_copies_together(served: ServerUnderTest, *tasks: Task) -> None:
    """Check the tasks in a batch. A failure has no measurement, since its size depends on when the requests meet."""
    assert_copies(served, *tasks[:2])
    require_batches(served)
    for _ in range(BATCH_TRIES):
        try:
            replies = assert_copies(served, *tasks, send=joining)
        except Violation as violation:
            if violation.symptom in ("crash", "hang", "endless-answer", NOT_TURBOQUANT):
                raise
            raise Violation("wrong-in-a-batch", f"{violation.message}; it is right alone") from None
        if shared_a_batch(replies):
            return
    raise Inconclusive(NEVER_TOGETHER)
