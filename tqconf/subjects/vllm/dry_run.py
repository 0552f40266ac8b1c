"""Drive vLLM's own scheduler and block pool through whole requests. Chance stands in for the model and its drafter."""

import random
from collections import deque
from collections.abc import Sequence
from typing import Any

from vllm import SamplingParams
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from tqconf.spec.planning import PlanRequest
from tqconf.spec.scheduling import PATIENCE, DryRequest, DryRun
from tqconf.subjects.vllm.planner import started_core

TOKEN = 1  # the only one that is ever drafted or sampled


class _StepLoop:
    """The engine core's loop. Under async scheduling, a step is scheduled before the last one's output is known."""

    def __init__(self, core: Any, drafts: int, seed: int) -> None:
        self._scheduler = core.scheduler
        self._most_in_flight = core.batch_queue_size
        self._most_drafts = drafts
        self._hands_back_drafts = drafts > 0 and not core.vllm_config.scheduler_config.async_scheduling
        self._random = random.Random(seed)
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self.rejected_drafts = 0

    def step(self) -> bool:
        """Schedule a step, and finish the oldest if no more may be in flight. Tell whether a token came out."""
        step = self._scheduler.schedule()
        self._in_flight.append((step, self._output_of(step)))
        if len(self._in_flight) < self._most_in_flight:
            return False
        step, output = self._in_flight.popleft()
        results = self._scheduler.update_from_output(step, output)
        if self._hands_back_drafts:
            drafts = [[TOKEN] * self._random.randint(0, self._most_drafts) for _ in output.req_ids]
            self._scheduler.update_draft_token_ids(DraftTokenIds(output.req_ids, drafts))
        return any(each.new_token_ids for result in results.values() for each in result.outputs)

    def _output_of(self, step: Any) -> Any:
        names = list(step.num_scheduled_tokens)
        sampled = [self._sample(name, len(step.scheduled_spec_decode_tokens.get(name, ()))) for name in names]
        arguments: dict[str, Any] = {"req_ids": names, "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            arguments["req_id_to_index"] = {name: row for row, name in enumerate(names)}
        return ModelRunnerOutput(**arguments)

    def _sample(self, name: str, drafts: int) -> list[int]:
        if self._scheduler.requests[name].is_prefill_chunk:
            return []
        accepted = self._random.randint(0, drafts)
        self.rejected_drafts += drafts - accepted
        return [TOKEN] * (1 + accepted)


def _engine_request(core: Any, name: str, request: DryRequest, context_limit: int) -> Any:
    prompt = [TOKEN + 1 + request.text] * request.prompt_length(context_limit)
    sampling = SamplingParams(max_tokens=request.answer_tokens, ignore_eos=True)
    return Request(name, prompt, sampling, None, block_hasher=core.request_block_hasher)


def dry_run(engine: PlanRequest, requests: Sequence[DryRequest], seed: int) -> DryRun:
    """Start the engine, give it all the requests at once, and step until they end or it is stuck."""
    with started_core(engine) as core:
        limit = core.vllm_config.model_config.max_model_len
        added = [_engine_request(core, str(index), request, limit) for index, request in enumerate(requests)]
        for request in added:
            core.scheduler.add_request(request)
        loop = _StepLoop(core, engine.drafts, seed)
        idle_steps = 0
        while idle_steps < PATIENCE and core.scheduler.has_unfinished_requests():
            idle_steps = 0 if loop.step() else idle_steps + 1
        return DryRun(
            context_limit=limit,
            answered_tokens=[request.num_output_tokens for request in added],
            preemptions=sum(request.num_preemptions for request in added),
            rejected_drafts=loop.rejected_drafts,
        )
