"""Give prompts to the scheduler of an engine core that runs no model, and see which steps it makes of them."""

from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from tqconf.spec.deployment import bursts

Steps = list[list[tuple[int, int]]]
_numbers = count(1)


def _add(core: Any, prompt: list[int]) -> Any:
    request = Request(
        f"request-{next(_numbers)}", prompt, SamplingParams(max_tokens=1), None, block_hasher=core.request_block_hasher
    )
    core.scheduler.add_request(request)
    return request


def first_step_tokens(core: Any, prompt_tokens: int) -> int:
    _add(core, [0] * prompt_tokens)
    return int(core.scheduler.schedule().total_num_scheduled_tokens)


def _serve(core: Any, *prompts: list[int]) -> Steps:
    """Schedule prompts that arrive together, until each has ended or the scheduler stalls."""
    waiting = {request.request_id: request for request in [_add(core, prompt) for prompt in prompts]}
    steps = []
    while waiting and (scheduled := core.scheduler.schedule().num_scheduled_tokens):
        steps.append([(waiting[id].num_computed_tokens - new, new) for id, new in scheduled.items()])
        ended = [id for id in scheduled if waiting[id].num_computed_tokens >= waiting[id].num_prompt_tokens]
        core.scheduler.finish_requests(ended, RequestStatus.FINISHED_ABORTED)
        waiting = {id: request for id, request in waiting.items() if id not in ended}
    core.scheduler.finish_requests(list(waiting), RequestStatus.FINISHED_ABORTED)
    return steps


def steps_of_bursts(core: Any, chunk: int, context: int) -> Steps:
    steps = []
    for burst in bursts(chunk, context):
        filler, short, longer = ([next(_numbers)] * length for length in (burst.filler, burst.short, burst.longer))
        if burst.short_is_cached:
            _serve(core, short)
        steps += _serve(core, filler, short, longer)
    return steps
