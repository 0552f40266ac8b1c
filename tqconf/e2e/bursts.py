"""Prompts that reach the scheduler together, so that a step holds a cached prompt beside a longer, new one."""

from tqconf.canaries.tasks import Task, copy_task
from tqconf.e2e.copying import assert_copies, one_by_one
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import NotApplicable, Violation
from tqconf.spec.deployment import bursts

MOST_CHUNK = 16384
ANSWER_TOKENS = 4
PROMPTS_AT_ONCE = 4


def wrongly_answered(served: ServerUnderTest, tasks: list[Task], before: list[Task]) -> list[Task]:
    """Serve some tasks alone, so that their prefixes are cached, and then all at once."""
    assert_copies(served, *before, send=one_by_one(cached=True))
    replies = served.http_client().generate_together([task.prompt for task in tasks], ANSWER_TOKENS)
    return [task for task, reply in zip(tasks, replies, strict=True) if reply.tokens != task.answer]


def assert_right_in_bursts(served: ServerUnderTest, seed: int) -> None:
    """Check each burst. Its first prompt keeps the engine busy, so that the others reach the scheduler together."""
    if not served.settings.batches:
        raise NotApplicable("the server takes one request at a time")
    sharing = PROMPTS_AT_ONCE if served.connect().info().slots_may_share else 1  # such a server preempts no request
    chunk = min(served.settings.chunk, MOST_CHUNK, served.context_length() // sharing - 16)
    if not bursts(chunk, served.context_length()):
        raise NotApplicable(f"a step of {chunk} tokens has no room for two prompts")
    for index, burst in enumerate(bursts(chunk, served.context_length())):
        lengths = [chunk, burst.filler, burst.short, burst.longer]
        tasks = [copy_task(length, ANSWER_TOKENS, (seed, index, place)) for place, length in enumerate(lengths)]
        short = tasks[2]
        before = [short] if burst.short_is_cached else []
        if wrong := wrongly_answered(served, tasks, before):
            break
    else:
        return

    assert_copies(served, *wrong)
    symptom = "batch-drops-context" if wrong == [short] else "wrong-in-a-batch"
    message = f"a prompt of {len(wrong[0].prompt)} tokens is right alone, and wrong among prompts of {lengths} tokens"
    control_passes = served.ask_control(lambda control: not wrongly_answered(control, tasks, before))
    raise blame_by_control(Violation(symptom, message), control_passes=control_passes)
