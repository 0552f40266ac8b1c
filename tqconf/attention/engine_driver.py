"""The engine layer's driver. Like a scheduler, it owns requests and their blocks; a case says what happens next."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.formats import SlotFormat
from tqconf.attention.batch_runner import BatchRunner, Work
from tqconf.attention.cache import PagedCache, Placement
from tqconf.attention.inputs import LARGE, Inputs
from tqconf.attention.kernel_driver import KernelDriver
from tqconf.attention.offset_inputs import OffsetInputs
from tqconf.emulation.operations import MemoryUse, memory_use
from tqconf.emulation.rehearsal import skipping_arithmetic
from tqconf.outcomes.blame import subject_code
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import note
from tqconf.spec.attention import EngineConfig, Layer, Subject


@dataclass
class RunningRequest:
    blocks: list[int]
    length: int = 0


@dataclass(frozen=True)
class StepRow:
    """One request's part in a step, in one layer."""

    request: int
    layer: int
    cached: int
    prefilling: bool
    queries: Tensor
    keys: Tensor
    values: Tensor
    context: Tensor  # its slots after the step, the new tokens' included
    output: Tensor


@dataclass(frozen=True)
class Step:
    """One batch that has run, with all that is needed to judge it."""

    layer: Layer
    format: SlotFormat
    rows: list[StepRow]
    replayed: bool
    host_slack: int
    rerun: Callable[..., "Step"]  # the same tokens again, with `only=`, `eager=` or `host_slack=` changed
    common: Tensor | None  # as in `Inputs`


class EngineDriver:
    def __init__(
        self,
        subject: Subject,
        config: EngineConfig,
        device: torch.device,
        seed: int,
        placement: Placement,
        *,
        offset: bool,
    ) -> None:
        layer = config.layer
        self.config = config
        self.requests: list[RunningRequest] = []
        self._format = KernelDriver(subject, layer, device, seed, Placement()).observe_slot_format()
        kind_of_inputs = partial(OffsetInputs, elementwise=self._format.fp8_keys) if offset else Inputs
        self._inputs = kind_of_inputs(layer, device, seed)
        with subject_code(configuring=True):
            self._backend = subject.backend(config)
        if self._backend.slot_bytes != self._format.size:
            raise Violation("slot-size", f"a slot has {self._backend.slot_bytes} bytes, not {self._format.size}")
        blocks = config.max_requests * math.ceil(config.max_context / layer.page_size)
        if config.cache_tokens:
            blocks = config.cache_tokens // layer.page_size + config.max_requests
        self._caches = [
            PagedCache(layer, self._format.size, blocks, device, placement, config.group_of(index))
            for index in range(config.layers)
        ]
        self._cache = self._caches[0]  # all have the same sizes
        self._block_order = self._inputs.shuffled(self._cache.blocks)
        self._runner = BatchRunner(self._backend, config, self._caches)
        note("graph mode", self._backend.graph_mode.name)

    def capture(self, requests: Sequence[int] | None = None) -> None:
        """Capture graphs for batches of these sizes, or of the largest, if the build's graph mode has any."""
        self._runner.capture(requests or [self.config.max_requests])

    def warm_up(self, requests: int) -> None:
        """Do what a server does before it serves: capture graphs for a batch of this size, and lock the workspace."""
        self.capture(requests=[requests])
        self.lock_workspace()

    def require_graphs(self) -> None:
        """End a case that is about full CUDA graphs if the build has chosen to capture none."""
        if not self._backend.graph_mode.decode:
            raise NotApplicable(f"in the graph mode {self._backend.graph_mode.name}, attention is never captured")

    def require_replay(self, step: Step) -> None:
        """End the case unjudged if a batch of decodes ran eagerly, though the graph mode has full graphs for it."""
        if self._backend.graph_mode.decode and not step.replayed:
            raise Inconclusive("the step was not replayed from a graph")

    def lock_workspace(self) -> bool:
        """Do to the workspace what the build's runner does after capturing, and tell whether it is then locked."""
        with subject_code():
            return self._backend.lock_workspace()

    def workspace(self) -> Tensor:
        with subject_code():
            return self._backend.workspace()

    def prefill(self, lengths: Sequence[int]) -> None:
        """Admit requests with this many tokens already cached, by the oracle's encoder. Zero is a fresh prompt."""
        for length in lengths:
            self.requests.append(request := RunningRequest(blocks=[]))
            if length == 0:
                continue
            self._grow(request, length)
            piece = LARGE // (self.config.layer.kv_heads * self.config.layer.head_size)
            for cache in self._caches:
                for slots in cache.slots(request.blocks, 0, length).split(piece):
                    keys, values = self._inputs.keys(len(slots)), self._inputs.vectors(len(slots))
                    cache.write(slots, oracle.encode(keys, values, self._format))

    def share_prefix(self, request: int) -> None:
        """Admit a request that hits the prefix cache on all the full blocks of another."""
        full = self.requests[request].length // self._cache.block_size
        self.requests.append(RunningRequest(self.requests[request].blocks[:full], full * self._cache.block_size))

    def reject(self, request: int, drafts: int) -> None:
        """Take back the last tokens. Their slots keep what was written."""
        self.requests[request].length -= drafts

    def finish(self, request: int) -> None:
        """Remove a request. Its blocks are the next to be handed out, with their old contents."""
        del self.requests[request]

    def step(self, new_tokens: Sequence[int], host_slack: int = 0) -> Step:
        """Run one batch with this many new tokens for each request; zero leaves a request out.

        With `host_slack`, the host believes that every decoding request is that much longer than it is,
        as under async scheduling after rejected drafts.
        """
        return self._execute(self._schedule(new_tokens), host_slack=host_slack)

    def step_memory(self, new_tokens: Sequence[int]) -> MemoryUse:
        """Run a step, and return the memory that the subject takes beyond what it had before."""
        batch = list(self._schedule(new_tokens).values())
        return memory_use(lambda: self._run(batch, host_slack=0, eager=True))

    def rehearse_chunk(self, cached: int, new: int, captured_requests: int) -> None:
        """Warm up, and run one chunk on a context of any length. Only its effect on the workspace is judged.

        Every block of the context is the same one, so the cache can be small. On the CPU, nothing is computed.
        """
        blocks = self._block_order[:1] * self._cache.blocks_for(cached + new)
        qkv = torch.stack([self._projections(cached, new) for _ in self._caches])
        work = Work(blocks, cached, qkv, prefilling=True)
        with nullcontext() if work.qkv.is_cuda else skipping_arithmetic():
            self.capture(requests=[captured_requests])
            can_move = not self.lock_workspace() and self._backend.graph_mode.decode
            captured = self.workspace() if can_move else None  # held, so that no new one can get its address
            self._run([work], host_slack=0, eager=True)
        if captured is not None and self.workspace().data_ptr() != captured.data_ptr():
            raise Violation("workspace-moved", f"a chunk on {cached:,} tokens moves the workspace that graphs captured")

    def timed_step(self, new_tokens: Sequence[int]) -> tuple[Step, Callable[[], float]]:
        """Run a step without a graph. Return it, and a function that runs it again and returns its seconds."""
        works = self._schedule(new_tokens)
        return self._execute(works, host_slack=0, eager=True), partial(self._runner.seconds, list(works.values()))

    def profiled_memory(self) -> int:
        """Return the most bytes that the subject holds in the run by which it sizes its cache."""
        return memory_use(self._runner.profile).peak

    def _projections(self, cached: int, count: int) -> Tensor:
        inputs = self._inputs
        return torch.cat(
            [inputs.queries(count), inputs.keys(count, continuing=cached > 0), inputs.vectors(count)], dim=1
        )

    def _schedule(self, new_tokens: Sequence[int]) -> dict[int, Work]:
        works = {}
        for index, (request, count) in enumerate(zip(self.requests, new_tokens, strict=True)):
            if count:
                cached = request.length
                self._grow(request, count)
                qkv = torch.stack([self._projections(cached, count) for _ in self._caches])
                prefilling = cached == 0 or count > self.config.decode_len
                works[index] = Work(tuple(request.blocks), cached, qkv, prefilling)
        return works

    def _grow(self, request: RunningRequest, tokens: int) -> None:
        request.length += tokens
        taken = {block for other in self.requests for block in other.blocks}
        free = [block for block in self._block_order if block not in taken]
        request.blocks += free[: max(self._cache.blocks_for(request.length) - len(request.blocks), 0)]

    def _run(self, batch: list[Work], host_slack: int, eager: bool) -> tuple[Tensor, bool]:
        """Run a batch. If it hits a locked workspace, name the symptom after the kind of step."""
        try:
            return self._runner.run(batch, host_slack, eager=eager)
        except Violation as violation:
            if "Workspace is locked" not in violation.message:
                raise
            chunk = "prefill" if self.config.chunked_prefill else "unchunked"
            kind = chunk if any(work.prefilling for work in batch) else "decode"
            raise Violation(f"workspace-locked-{kind}", violation.message) from violation

    def _execute(
        self, works: dict[int, Work], *, host_slack: int, only: int | None = None, eager: bool = False
    ) -> Step:
        order = [index for index in works if only in (None, index)]
        order.sort(key=lambda index: works[index].count > self._backend.decode_threshold)
        batch = [works[index] for index in order]
        with self._runner.only_writing(batch):
            output, replayed = self._run(batch, host_slack, eager)

        rows = []
        for index, work, outputs in zip(order, batch, output.split([w.count for w in batch], dim=1), strict=True):
            for layer, cache in enumerate(self._caches):
                queries, keys, values = work.qkv[layer].split(self._runner.head_counts, dim=1)
                context = cache.read(cache.slots(work.blocks, 0, work.length))
                rows.append(
                    StepRow(index, layer, work.cached, work.prefilling, queries, keys, values, context, outputs[layer])
                )
        rerun = partial(self._execute, works, host_slack=host_slack)
        return Step(self.config.layer, self._format, rows, replayed, host_slack, rerun, self._inputs.common)
