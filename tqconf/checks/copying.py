"""Did the served canary copy its prompt? If not, is TurboQuant to blame?"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from tqconf.canaries.tasks import Task
from tqconf.canaries.vocabulary import POISON
from tqconf.checks.limits import assert_at_least
from tqconf.outcomes import Violation
from tqconf.serving.api import Reply, Server
from tqconf.serving.served import Served

NOT_TURBOQUANT = "wrong-without-turboquant", "an unquantized cache gets it wrong, so this is not TurboQuant's fault"

Play = Callable[[Server], Sequence[Reply]]  # sends some tasks to a server, in some way


def one_by_one(tasks: Sequence[Task], *, cached: bool = False, logprobs: int = 0) -> Play:
    return lambda server: [server.generate(t.prompt, len(t.answer), cached=cached, logprobs=logprobs) for t in tasks]


def joining(tasks: Sequence[Task]) -> Play:
    """Once the first is decoding, the others are sent three at a time."""

    def play(server: Server) -> list[Reply]:
        decoding, pool = Event(), ThreadPoolExecutor(4)
        first = pool.submit(server.generate, tasks[0].prompt, len(tasks[0].answer), on_first=decoding.set)
        first.add_done_callback(lambda _: decoding.set())
        decoding.wait()
        others = [pool.submit(server.generate, task.prompt, len(task.answer)) for task in tasks[1:]]
        pool.shutdown(wait=False)  # an interrupt must not wait for a server that hangs
        return [future.result() for future in (first, *others)]

    return play


def right_tokens(task: Task, reply: Reply) -> int:
    """A token too many counts against it."""
    tokens = reply.tokens
    return sum(got == wanted for got, wanted in zip(tokens, task.answer, strict=False)) - len(
        tokens[len(task.answer) :]
    )


def all_right(tasks: Sequence[Task], replies: Sequence[Reply]) -> bool:
    return [reply.tokens for reply in replies] == [task.answer for task in tasks]


def _diagnose(served: Served, tasks: Sequence[Task], play: Play, task: Task, reply: Reply) -> tuple[str, str]:
    """The symptom, from what the output is and from playing the same on servers that differ in one thing."""
    tokens = reply.tokens
    cut_short = tokens and tokens == task.answer[: len(tokens)] and reply.count == len(task.answer)
    if cut_short and served.setup.speculation and "llama" in served.setup.features:
        return "last-step-lost", "they are all that came, though the server counts the whole answer"
    control = served.control
    if served.is_control or (control and not all_right(tasks, play(control.server))):
        return NOT_TURBOQUANT
    unquantized = "; an unquantized cache gets it right" if control else ""
    if POISON in tokens:
        return "reads-stale-slot", f"it answers with what an earlier request left in the cache{unquantized}"
    # The first token comes from prefill. With no context, the canary can only repeat what it has just said.
    stuck = len(set(tokens[1:])) <= min(2, len(set(task.answer)) - 1)
    plain = served.without_speculation
    if plain and all_right(tasks, play(plain.server)):
        if stuck and tokens[:1] == task.answer[:1]:
            return "stuck-under-speculation", f"it repeats one token, but not without speculation{unquantized}"
        unquantized += "; it is right without speculation"
    if stuck:
        return "loop", f"it repeats one token{unquantized}"
    return "wrong-tokens", f"after a prompt of {len(task.prompt)} tokens{unquantized}"


def assert_copied(served: Served, tasks: Sequence[Task], play: Play, replies: Sequence[Reply]) -> None:
    for task, reply in zip(tasks, replies, strict=True):
        right = right_tokens(task, reply)
        diagnosis = _diagnose(served, tasks, play, task, reply) if right < len(task.answer) else ()
        assert_at_least("right tokens", right, len(task.answer), *diagnosis)


def assert_copies(served: Served, *tasks: Task, play: Play | None = None) -> Sequence[Reply]:
    play = play or one_by_one(tasks)
    replies = play(served.server)
    assert_copied(served, tasks, play, replies)
    return replies


def assert_copies_together(served: Served, *tasks: Task) -> None:
    """How many tokens go wrong in a batch depends on when requests meet, so that is no measurement."""
    assert_copies(served, *tasks[:2])
    try:
        assert_copies(served, *tasks, play=joining(tasks))
    except Violation as violation:
        if violation.symptom in ("crash", "hang", NOT_TURBOQUANT[0]):
            raise
        raise Violation("wrong-in-a-batch", f"{violation.message}; it is right alone") from None
